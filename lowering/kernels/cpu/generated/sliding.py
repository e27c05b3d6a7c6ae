"""Windows that each read few channels: depthwise and grouped convolutions, and pools of maxima.

A task copies a tile of an image as float32, with its padding, so that no window has to look for the image's edge.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .....graph.epilogue import Step
from .....graph.weights.panels import MAX_ROWS_BYTES, MAX_TAPS, Method, Panels
from .code import F32, I32, Function, Value, vector
from .epilogue import Epilogue
from .functions import load_widened
from .gather import Windows
from .multiply import SUMS_STRIDE, SUMS_WIDTH
from .threads import Kernel, launch, processor, threads_for

# With no more channels than this, what a few neighbouring windows read stays in the nearest cache.
_TILE_CHANNELS = 128
_TASKS_OF_A_THREAD = 4


@dataclass(frozen=True)
class _Variant:
    panels: Panels
    source: np.dtype
    is_grouped: bool
    epilogue: Epilogue


def slide(
    panels: Panels,
    windows: Windows,
    groups: int,
    operands: Sequence[Any],
    terms: Sequence[Any],
    steps: tuple[Step, ...],
    result: jax.ShapeDtypeStruct,
    is_alone: bool,
) -> Any:
    """`operands` are the images, any weights, and the zero point of bytes that have weights."""
    columns, at = result.shape[-1], windows
    inputs, outputs = at.channels // groups, columns // groups
    threads = 1 if is_alone else threads_for(result.size * (at.depth // groups + 8) / panels.lanes)
    tile = _tile(panels, at, inputs, outputs, columns, threads * _TASKS_OF_A_THREAD / result.shape[0])
    counts = [-(-size // part) for size, part in zip((at.windows_down, at.windows_across, columns), tile)]
    pitch = _pitch(tile[2] // outputs * inputs)
    line = pitch * _reach(tile[1], at.stride_across, at.taps_across, at.dilation_across)
    sizes = columns, inputs, outputs, pitch, line, *tile, *counts, *at
    epilogue = Epilogue.of(steps, terms, result, panels.lanes)
    variant = _Variant(panels, np.dtype(operands[0].dtype), inputs * outputs > 1, epilogue)
    return launch(_slide, variant, [*operands, *terms], result, sizes, result.shape[0] * math.prod(counts), threads)


def _pitch(channels: int) -> int:
    """An odd number of cache lines, so that pixels fall into different sets."""
    return 64 * (-(-channels // 16) | 1)


def _reach(windows: Any, stride: Any, taps: Any, dilation: Any) -> Any:
    return (windows - 1) * stride + (taps - 1) * dilation + 1


def _tile(panels: Panels, at: Windows, inputs: int, outputs: int, columns: int, parts: float) -> tuple[int, int, int]:
    """A task's windows down and across, and its columns. If it can, it makes that many `parts` of an image."""
    units = -(-at.windows_across // panels.height), -(-columns // (unit := math.lcm(panels.width, outputs)))
    runs, count = units[0], _evenly(units[1], max(_TILE_CHANNELS // unit * outputs // max(inputs, outputs), 1))
    room = min(processor().cache_bytes // 3, MAX_ROWS_BYTES)

    def size(down: int) -> int:
        across = _reach(runs * panels.height, at.stride_across, at.taps_across, at.dilation_across)
        pixel = _pitch(count * unit // outputs * inputs)
        return _reach(down, at.stride_down, at.taps_down, at.dilation_down) * across * pixel

    while size(min(at.windows_down, 2 * at.taps_down)) > room and runs * count > 1:
        runs, count = (-(-runs // 2), count) if runs > count else (runs, -(-count // 2))
    others = -(-units[0] // runs) * -(-units[1] // count)
    most = min((room - size(1)) // (size(2) - size(1)) + 1, math.ceil(at.windows_down * others / parts))
    down = _evenly(at.windows_down, max(most, 1))
    assert size(down) <= MAX_ROWS_BYTES and count * unit <= SUMS_WIDTH
    return down, runs * panels.height, count * unit


def _evenly(total: int, most: int) -> int:
    return -(-total // -(-total // most))


def _slide(f: Kernel, variant: _Variant) -> None:
    panels, (x, weights, *others) = variant.panels, f.buffers
    (columns, inputs, outputs, pitch, line), tile, counts = f.sizes[:5], f.sizes[5:8], f.sizes[8:11]
    at, is_pool, is_integer = Windows(*f.sizes[11:]), panels.method is Method.MAXIMA, variant.source != np.float32
    pixels, sums, offsets = f.scratch(MAX_ROWS_BYTES), f.scratch(panels.height * SUMS_STRIDE), f.scratch(8 * MAX_TAPS)
    zero = load_widened(others[0], variant.source) if is_integer and not is_pool else f.constant(0, I32)
    depth, step = at.taps_down * at.taps_across * inputs, at.stride_across * pitch
    for turn in f.range(0, depth):
        down, across = turn // inputs // at.taps_across, turn // inputs % at.taps_across
        place = down * at.dilation_down * line + across * at.dilation_across * pitch
        f.store(offsets + 8 * turn, place + 4 * (turn % inputs))
    for task in f.tasks():
        bounds = []
        for part, count, size in list(zip(tile, counts, (at.windows_down, at.windows_across, columns)))[::-1]:
            bounds.append((start := task % count * part, (start + part).at_most(size)))
            task //= count
        image, ((first, last), (left, right), (top, bottom)) = task, bounds
        corner = top * at.stride_down - at.top, left * at.stride_across - at.left, first // outputs * inputs
        extent = (
            _reach(bottom - top, at.stride_down, at.taps_down, at.dilation_down),
            _reach(right - left, at.stride_across, at.taps_across, at.dilation_across),
            (last - first) // outputs * inputs,
        )
        source = x + image * at.height * at.width * at.channels * variant.source.itemsize
        copier = _tile_copier(variant.source, panels.lanes, -math.inf if is_pool else 0)
        f.call(copier, source, *at[:3], *corner, *extent, pixels, line, pitch, zero.cast("sext", top.type))
        run, own = _run(panels, variant.is_grouped), weights + first * depth * 4
        for down in f.range(top, bottom):
            for across in f.range(left, right, panels.height):
                start = pixels + (down - top) * at.stride_down * line + (across - left) * step
                f.call(run, start, step, offsets, depth, own, last - first, inputs, outputs, sums)
                for k in f.range(0, (right - across).at_most(panels.height)):

                    def total(column: Value, lanes: int, k: Value = k, first: Value = first) -> Value:
                        found = f.load(sums + k * SUMS_STRIDE + 4 * (column - first), F32, lanes)
                        return found.cast("fptosi", I32) if is_integer else found

                    offset = ((image * at.windows_down + down) * at.windows_across + across + k) * columns
                    variant.epilogue.finish_row(f, total, f.buffers, offset, first, last)


@functools.cache
def _tile_copier(dtype: np.dtype, lanes: int, fill: float) -> int:
    """`copy(image, its three sizes, the tile's three starts, its three sizes, to, line, pitch, zero_point)`."""
    f = Function("copy_tile", 14)
    image, height, width, channels, top, left, first, rows, pixels, count, to, line, pitch, zero = f.arguments
    for row in f.range(0, rows):
        y = top + row
        for pixel in f.range(0, pixels):
            x, target = left + pixel, to + row * line + pixel * pitch
            start = image + ((y * width + x) * channels + first) * dtype.itemsize
            for is_inside in f.either((y >= 0) & (y < height) & (x >= 0) & (x < width)):
                for index, size in f.vectors(0, count, lanes):
                    values = f.constant(fill, vector(F32, size))
                    if is_inside:
                        values = load_widened(start + index * dtype.itemsize, dtype, size)
                        values = values if values.is_float else (values - zero.cast("trunc", I32)).cast("sitofp", F32)
                    f.store(target + 4 * index, values)
    return f.compiled()


@functools.cache
def _run(panels: Panels, is_grouped: bool) -> int:
    """`run(start, step, offsets, depth, weights, columns, inputs, outputs, sums)` does a few neighbouring windows."""
    f, width, is_pool = Function("slide", 9), panels.width, panels.method is Method.MAXIMA
    start, step, offsets, depth, weights, columns, inputs, outputs, sums = f.arguments
    nothing = f.constant(-math.inf if is_pool else 0, vector(F32, width))
    for column in f.range(0, columns, width):
        own = start + 4 * (column // outputs * inputs if is_grouped else column)
        starts, panel = [own + k * step for k in range(panels.height)], weights + 4 * column * depth
        with f.carrying(0, depth, 1, [nothing] * panels.height) as (turn, totals):
            offset = f.load(offsets + 8 * turn)
            values = [f.load(each + offset, F32, 1 if is_grouped else width) for each in starts]
            if is_pool:
                totals[:] = (x.equals(x).choose(total.at_least(x), x) for total, x in zip(totals, values))
            else:
                factors = f.load(panel + 4 * width * turn, F32, width)
                totals[:] = (factors.times_plus(x, total) for total, x in zip(totals, values))
        for k, total in enumerate(totals):
            f.store(sums + k * SUMS_STRIDE + 4 * column, total)
    return f.compiled()
