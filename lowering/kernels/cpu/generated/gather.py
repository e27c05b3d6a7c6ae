"""Copies rows of a product's left operand into the type and the order that the inner loops read."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .....graph.weights.panels import Method, Panels
from . import instructions
from .code import F32, I8, I16, I32, Function, Value, bytes_of, vector

_ELEMENTS = {4: F32, 2: I16, 1: I8}
_ROWS_AHEAD = 4


class Windows(NamedTuple):
    """The rows as windows of [batch, height, width, channels] images. A matrix is one line of pixels."""

    height: Any
    width: Any
    channels: Any
    windows_down: Any
    windows_across: Any
    taps_down: Any = 1
    taps_across: Any = 1
    stride_down: Any = 1
    stride_across: Any = 1
    top: Any = 0
    left: Any = 0
    dilation_down: Any = 1
    dilation_across: Any = 1

    @property
    def depth(self) -> Any:
        return self.taps_down * self.taps_across * self.channels

    @property
    def are_pixels(self) -> bool:
        """Whether the images are the rows as they stand."""
        return self[3:] == Windows(*self[:3], self.height, self.width)[3:]


@functools.cache
def row_gatherer(panels: Panels, dtype: np.dtype) -> int:
    """The address of `gather(x, first_row, rows, to, stride, padded_depth, fill, needs_sums, *windows)`.

    Bytes become unsigned, as `fill` must be, which stands for what lies outside an image. With `needs_sums`, each row
    of them is followed by its sum, in the last four bytes of its stride.
    """
    f = Function("gather", 8 + len(Windows._fields))
    x, first, rows, to, stride, padded_depth, fill, needs_sums, *sizes = f.arguments
    at, element = Windows(*sizes), _ELEMENTS[panels.left_type.itemsize]
    size, source_size = bytes_of(element), dtype.itemsize
    lanes = panels.lanes * 4 // max(size, source_size)
    zero = f.constant(0, element)
    outside = fill.cast("trunc", element) if panels.is_integer else zero

    # Another core may have written the rows, and those of one head lie too far apart for the hardware to guess.
    ahead = at.stride_across * at.channels * (_ROWS_AHEAD * source_size)

    def move(start: Value, target: Value, index: Value, lanes: int) -> None:
        values = f.load(start + index * source_size, _ELEMENTS[source_size], lanes)
        if panels.is_integer:
            values = (values ^ -128 if dtype == np.int8 else values).cast("zext", element)
        elif dtype == np.float32 and panels.left_type == ml_dtypes.bfloat16:
            values = instructions.to_halves(values)
        f.store(target + index * size, values)
        if lanes > 1:
            f.prefetch(start + index * source_size + ahead)

    def copy(start: Value, target: Value, count: Value) -> None:
        for index, width in f.vectors(0, count, lanes):
            move(start, target, index, width)

    def pad(target: Value, count: Value, value: Value) -> None:
        """It runs on into what is written next, or into the row's spare line."""
        for index in f.range(0, count, lanes):
            f.store(target + index * size, value.spread(lanes))

    line = first // at.windows_across
    place = [line // at.windows_down, line % at.windows_down, first % at.windows_across]
    joined = at.dilation_across.equals(1).choose(at.taps_across, 1)  # the taps that lie side by side
    run = joined * at.channels
    with f.carrying(0, rows, 1, place) as (row, (image, down, across)):
        for tap in f.range(0, at.taps_down):
            y = down * at.stride_down - at.top + tap * at.dilation_down
            for side in f.range(0, at.taps_across, joined):
                left = across * at.stride_across - at.left + side * at.dilation_across
                target = to + row * stride + (tap * at.taps_across + side) * at.channels * size
                start = x + ((image * at.height + y) * at.width + left) * at.channels * source_size
                has_line = (y >= 0) & (y < at.height)
                for is_inside in f.either(has_line & (left >= 0) & (left + joined <= at.width)):
                    if is_inside:
                        is_short = (run < lanes) & ((at.height - 1 - y) * at.width * at.channels >= lanes)
                        copy(start, target, is_short.choose(lanes, run))  # it runs on, as `pad` does
                        continue
                    before = (left * -1).at_least(0).at_most(joined) * at.channels
                    end = has_line.choose(((at.width - left).at_most(joined) * at.channels).at_least(before), before)
                    pad(target, before, outside)
                    copy(start + before * source_size, target + before * size, end - before)
                    pad(target + end * size, run - end, outside)
        pad(to + row * stride + at.depth * size, padded_depth - at.depth, zero)
        if panels.is_integer:
            with f.when(needs_sums > 0):
                f.store(to + (row + 1) * stride - 4, _sum(f, to + row * stride, padded_depth, element, panels))
        if panels.method is Method.ROUNDED_CODES:
            for index in f.range(0, padded_depth, panels.block):
                _round_block(f, to + row * stride + 4 * index, panels)
        ends_line = (across + 1).equals(at.windows_across)
        ends_image = ends_line & (down + 1).equals(at.windows_down)
        lower = ends_image.choose(0, ends_line.choose(down + 1, down))
        place[:] = ends_image.choose(image + 1, image), lower, ends_line.choose(0, across + 1)
    return f.compiled()


def gather_floats(
    f: Function, panels: Panels, start: Value, pitch: Value, count: Value, length: Value, *to: Any
) -> None:
    """Gathers rows of float32 that lie `pitch` elements apart. `to` is the address, the stride and the padded depth."""
    windows = Windows(1, count * pitch, 1, 1, count, taps_across=length, stride_across=pitch)
    f.call(row_gatherer(panels, np.dtype(np.float32)), start, 0, count, *to, 0, 0, *windows)


def _sum(f: Function, row: Value, depth: Value, element: Any, panels: Panels) -> Value:
    lanes = min(panels.step, panels.lanes)
    with f.carrying(0, depth, lanes, [f.constant(0, vector(I32, lanes))]) as (index, total):
        total[0] += f.load(row + index * bytes_of(element), element, lanes).cast("zext", I32)
    return total[0].across()


def _round_block(f: Function, block: Value, panels: Panels) -> None:
    """Replaces floats with 16-bit integers, paired as the halves of a word of codes are; their scale; and their sum."""
    values = f.load(block, F32, panels.block)
    scale = f.elementwise("fabs", values).across(Value.at_least).at_least(1e-30) * (1 / 32767)
    steps = f.elementwise("roundeven", values * (1 / scale))
    order = np.arange(panels.block).reshape(-1, 2, panels.group // 2).swapaxes(1, 2).ravel().tolist()
    f.store(block, steps.equals(steps).choose(steps, 0).cast("fptosi", I32).cast("trunc", I16).shuffled(order))
    f.store(block + 2 * panels.block, scale)
    f.store(block + (2 * panels.block + 4), steps.across() * scale)
