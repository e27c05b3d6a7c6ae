"""A product or a convolution with packed weights, and the elementwise ops that follow it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .....graph.epilogue import Step
from .....graph.processor import Processor
from .....graph.weights.panels import HALVES_MARK, MAX_ROWS_BYTES, Method, Panels
from . import instructions, winograd
from .code import F32, I8, I32, I64, Value
from .epilogue import Epilogue
from .gather import Windows, row_gatherer
from .multiply import SUMS_STRIDE, SUMS_WIDTH, panel_product
from .threads import Kernel, launch, processor, threads_for

_MIN_ROWS, _MAX_ROWS = 36, 192
# More columns repay a copy of the rows that lies well in the cache.
_MAX_COLUMNS_IN_PLACE = 256
# For the choice of tasks: the products that a lane does in a cycle, and the bytes that a core reads from far memory.
_PRODUCTS = {
    Method.HALVES: 4,
    Method.ROUNDED_CODES: 3,
    Method.WIDENED_BYTES: 4,
    Method.BYTES: 8,
    Method.HALF_TILES: 16,
    Method.BYTE_TILES: 32,
}
_FAR_BYTES = 6
_TASK_CYCLES, _ROW_CYCLES = 400, 60


@dataclass(frozen=True)
class _Variant:
    panels: Panels
    source: np.dtype
    epilogue: Epilogue


def product(
    panels: Panels,
    windows: Windows,
    operands: Sequence[Any],
    terms: Sequence[Any],
    steps: tuple[Step, ...],
    result: jax.ShapeDtypeStruct,
    is_winograd: bool = False,
    is_alone: bool = False,
) -> Any:
    """`operands` are the left one, the panels, and for integers its zero point and their table."""
    rows, columns, write, most = math.prod(result.shape[:-1]), result.shape[-1], _product, _MAX_ROWS
    image, source = (windows.windows_down, windows.windows_across), np.dtype(operands[0].dtype)
    if is_winograd:
        down, across = (-(-size // 2) for size in image)
        windows = Windows(*windows[:3], down, across, 4, 4, 2, 2, windows.top, windows.left)
        rows, write, most = result.shape[0] * down * across, _winograd_convolution, winograd.MAX_TILES
    height, span, threads = _divide(panels, rows, depth := windows.depth, columns, most, is_alone, processor())
    spans = -(-columns // span)
    in_place = windows.are_pixels and columns <= _MAX_COLUMNS_IN_PLACE and panels.reads_in_place(source, depth)
    sizes = rows, columns, height, span, spans, panels.steps(depth), panels.row_bytes(depth), in_place, *image, *windows
    variant = _Variant(panels, source, Epilogue.of(steps, terms, result, panels.lanes))
    return launch(write, variant, [*operands, *terms], result, sizes, -(-rows // height) * spans, threads)


@functools.lru_cache(1024)
def _divide(
    panels: Panels, rows: int, depth: int, columns: int, most: int, is_alone: bool, processor: Processor
) -> tuple[int, int, int]:
    """The rows and the columns of a task, and the number of threads.

    A task copies its rows, which should then stay in the core's own cache, and reads the weights of its columns.
    """
    count, panel_bytes = panels.shape(depth, columns)
    row_bytes, pace = panels.row_bytes(depth), panels.lanes * _PRODUCTS.get(panels.method, 2)

    def cycles(height: int, width: int) -> float:
        arithmetic = height * panels.width * (depth / pace + 4 / panels.lanes)
        overlap = 1 if height < panels.height or panels.is_tiled else 2
        return width * (arithmetic + panel_bytes / _FAR_BYTES / overlap) + _TASK_CYCLES + height * _ROW_CYCLES

    threads = 1 if is_alone else threads_for(cycles(rows, count))

    def duration(task: tuple[int, int]) -> float:
        height, width = task
        blocks, spans = -(-rows // height), -(-count // width)
        turns = -(-blocks * spans // threads) + (threads > 1) / 2  # threads start late, and run unevenly
        copies = min(turns, blocks, -(-blocks // threads) + (threads > 1))  # a thread's tasks mostly share their rows
        return turns * cycles(min(height, rows), width) + copies * min(height, rows) * 4 * depth / _FAR_BYTES

    fitting = max(processor.cache_bytes // 2 // row_bytes, _MIN_ROWS)
    most = min(fitting, most, MAX_ROWS_BYTES // row_bytes, rows + panels.height - 1)
    heights = range(panels.height, most + 1, panels.height)
    widths = sorted({-(-count // parts) for parts in range(1, 8 * threads + 1)}, reverse=True)
    height, width = min(itertools.product(heights, widths), key=duration)
    return height, width * panels.width, threads


def _tasks(f: Kernel, gather: Callable[[Value, Value], Any]) -> Iterator[tuple[Value, Value, Value, Value]]:
    """A loop that gives a task's first row, their number, and its columns' bounds. It calls `gather` for new rows."""
    (rows, columns, height, span, spans), held = f.sizes[:5], f.cell(-1)
    for task in f.tasks():
        top, first = task // spans * height, task % spans * span
        count = (rows - top).at_most(height)
        with f.when(f.load(held).differs(top)):
            gather(top, count)
            f.store(held, top)
        yield top, count, first, (first + span).at_most(columns)


def _product(f: Kernel, variant: _Variant) -> None:
    panels, columns, (steps, stride, in_place, _, _, *windows) = variant.panels, f.sizes[1], f.sizes[5:]
    x, weights, *others = f.buffers
    copy, sums = f.scratch(MAX_ROWS_BYTES), f.scratch(_MAX_ROWS * SUMS_STRIDE)
    zero = has_zeros = f.constant(0)
    if panels.is_integer:
        zero_point, table = others[:2]
        zero = (f.load(zero_point, I8) ^ (-128 if variant.source == np.int8 else 0)).cast("zext", I64)
        has_zeros = f.load(table + 8 * columns, I32).cast("zext", I64)
    is_copied = in_place <= has_zeros
    stride = is_copied.choose(stride, Windows(*windows).depth * variant.source.itemsize)
    multiply, depth, panel_bytes = f.constant(panel_product(panels)), steps * panels.step, steps * panels.step_bytes
    if panels.may_be_halves:
        end = weights + (columns + (panels.width - 1)) // panels.width * panel_bytes
        halves, count = panels.halves, (depth + panels.step) // panels.halves.step
        choices = (panel_product(halves), multiply), (count, steps), (count * halves.step, depth)
        multiply, steps, depth = (f.load(end - 4, I32).equals(HALVES_MARK).choose(*each) for each in choices)
        panel_bytes = steps * panels.step_bytes  # a step has as many bytes either way

    def gather(top: Value, count: Value) -> None:
        with f.when(is_copied):
            f.call(row_gatherer(panels, variant.source), x, top, count, copy, stride, depth, zero, has_zeros, *windows)

    if panels.is_tiled:
        instructions.Tiles(f).start()
    for top, count, first, last in _tasks(f, gather):
        left = is_copied.choose(copy, x + top * stride)
        for start in f.range(first, last, SUMS_WIDTH):
            stop = (start + SUMS_WIDTH).at_most(last)
            for column in f.range(start, stop, panels.width):
                panel = weights + column // panels.width * panel_bytes
                f.call(multiply, left, stride, count, panel, steps, sums + (column - start) * 4)
            for row in f.range(0, count):
                own = sums + row * SUMS_STRIDE - 4 * start
                total = functools.partial(_load_sums, own)
                if panels.is_integer:
                    with f.when(has_zeros > 0):
                        row_sum = f.load(left + (row + 1) * stride - 4, I32)
                        for column in f.range(start, stop, panels.lanes):
                            found = _centred(own, table + 4 * columns, row_sum, column, panels.lanes)
                            f.store(own + 4 * column, found)
                    total = functools.partial(_centred, own, table, zero.cast("trunc", I32))
                variant.epilogue.finish_row(f, total, f.buffers, (top + row) * columns, start, stop)
    if panels.is_tiled:
        instructions.Tiles(f).stop()


def _winograd_convolution(f: Kernel, variant: _Variant) -> None:
    panels, columns, (steps, stride, _, height, width, *windows) = variant.panels, f.sizes[1], f.sizes[5:]
    (x, weights), at = f.buffers[:2], Windows(*windows)
    left, sums = f.scratch(MAX_ROWS_BYTES), f.scratch(_MAX_ROWS * SUMS_STRIDE)

    def gather(top: Value, count: Value) -> None:
        for row in f.range(0, count):  # one at a time, so that each is transformed in the nearest cache
            own = left + row * stride
            f.call(row_gatherer(panels, variant.source), x, top + row, 1, own, stride, at.depth, 0, 0, *at)
            winograd.transform_window(f, panels, own, at.channels)

    for top, count, first, last in _tasks(f, gather):
        for start in f.range(first, last, panels.width):
            panel, part = weights + start // panels.width * steps * panels.step_bytes, steps // winograd.PLACES
            for place in f.range(0, winograd.PLACES):
                operands = left + 4 * place * at.channels, stride, count, panel + place * part * panels.step_bytes
                f.call(panel_product(panels), *operands, part, winograd.sums_of(panels, sums, place))
            for row in f.range(0, count):
                winograd.transform_sums(f, panels, own := sums + row * SUMS_STRIDE)
                line, across = (top + row) // at.windows_across, (top + row) % at.windows_across
                image, down = line // at.windows_down, line % at.windows_down
                for corner in f.range(0, 4):
                    line, pixel = 2 * down + corner // 2, 2 * across + corner % 2
                    total = functools.partial(_load_sums, winograd.sums_of(panels, own, corner) - 4 * start)
                    with f.when((line < height) & (pixel < width)):
                        offset, stop = ((image * height + line) * width + pixel) * columns, start + panels.width
                        variant.epilogue.finish_row(f, total, f.buffers, offset, start, stop.at_most(last))


def _load_sums(sums: Value, column: Value, lanes: int) -> Value:
    return sums.f.load(sums + 4 * column, F32, lanes)


def _centred(sums: Value, table: Value, factor: Value, column: Value, lanes: int) -> Value:
    """Integer sums, less what a zero point has added to them."""
    total, entry = (sums.f.load(each + 4 * column, I32, lanes) for each in (sums, table))
    return total - entry * factor
