"""Convolutions and pools. Padding and cropping are explicit, so that one graph holds for every input size."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Builder, Node, Tensor
from ..registry import Terms, generic_gradient, gradient
from .common import divide_or_zero, fused, rank_of, reshape_like, scatter_sum, sizes, sum_per_channel

generic_gradient("GridSample", "DeformConv")
generic_gradient("RoiAlign", "MaxRoiPool", operands=[0])


@dataclass
class Window:
    """A sliding window's attributes, with their defaults."""

    b: Builder
    rank: int
    attrs: dict[str, Any]

    def __post_init__(self) -> None:
        self.strides = self.attrs.get("strides") or [1] * self.rank
        self.dilations = self.attrs.get("dilations") or [1] * self.rank
        self.auto_pad = self.attrs.get("auto_pad", "NOTSET")
        self.pads = (self.auto_pad == "NOTSET" and self.attrs.get("pads")) or [0] * 2 * self.rank
        self.group = self.attrs.get("group", 1)
        self.axes = list(range(2, 2 + self.rank))

    def covered(self, steps: Tensor, kernel: Tensor) -> Tensor:
        """The extent of `steps` placements of the window."""
        b = self.b
        return b.Add(b.Add(b.Mul(b.Sub(steps, 1), self.strides), b.Mul(b.Sub(kernel, 1), self.dilations)), 1)

    def leading(self, excess: Tensor, is_automatic: bool = False) -> Tensor:
        """The padding before each axis. `excess` is how far the windows reach beyond the unpadded size."""
        b = self.b
        if not (is_automatic or self.auto_pad.startswith("SAME")):
            return b.constant(self.pads[: self.rank])
        return b.Div(b.Add(b.Max(excess, 0), int(self.auto_pad != "SAME_UPPER")), 2)

    def shift(self, x: Tensor, offset: Tensor, size: Tensor) -> Tensor:
        """`x` moved forward by `offset` in a frame of `size`: cropped where it sticks out, and zero elsewhere."""
        b = self.b
        after = b.Sub(b.Sub(size, offset), b.Shape(x, start=2))
        padded = b.Pad(x, b.Max(b.Concat(offset, after, axis=0), 0), None, self.axes)
        start = b.Max(b.Neg(offset), 0)
        return b.Slice(padded, start, b.Add(start, size), self.axes)

    def slide(self, op: str, x: Tensor, w: Tensor) -> Tensor:
        return self.b.node(op, [x, w], strides=self.strides, dilations=self.dilations, group=self.group)[0]

    def spread(self, dy: Tensor, w: Tensor, size: Tensor) -> Tensor:
        """The gradient of a convolution's input, of spatial `size`."""
        b = self.b
        full = self.slide("ConvTranspose", dy, w)
        return self.shift(full, b.Neg(self.leading(b.Sub(b.Shape(full, start=2), size))), size)

    def correlate(self, padded: Tensor, dy: Tensor) -> Tensor:
        """The gradient of a convolution's weight: a convolution in which the batch is the channels."""
        b, swap = self.b, [1, 0, *self.axes]
        size = b.Shape(padded, start=2)
        grouped = b.Reshape(padded, b.Concat(b.constant([0, self.group, -1]), size, axis=0))
        grouped = b.Transpose(grouped, perm=[2, 1, 0, *range(3, 3 + self.rank)])
        images = b.Reshape(grouped, b.Concat(b.constant([0, -1]), size, axis=0))
        filters = b.Transpose(dy, perm=swap)
        result = b.Conv(images, filters, strides=self.dilations, dilations=self.strides, group=self.group)
        return b.Transpose(result, perm=swap)


def _conv_input(b: Builder, dy: Tensor, x: Tensor, w: Tensor, *bias: Tensor, **attrs: Any) -> Tensor:
    return _window(b, attrs, x, w).spread(dy, w, sizes(b, x, 2))


def _conv_weight(b: Builder, dy: Tensor, x: Tensor, w: Tensor, *bias: Tensor, **attrs: Any) -> Tensor:
    window = _window(b, attrs, x, w)
    covered = window.covered(sizes(b, dy, 2), sizes(b, w, 2))
    return window.correlate(window.shift(x, window.leading(b.Sub(covered, sizes(b, x, 2))), covered), dy)


def _uncropped(window: Window, dy: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """The cotangent of all that a transposed convolution computes, before its padding is cut off."""
    b = window.b
    covered = window.covered(sizes(b, x, 2), sizes(b, w, 2))
    excess = b.Sub(b.Add(covered, window.attrs.get("output_padding") or 0), sizes(b, dy, 2))
    return window.shift(dy, window.leading(excess, "output_shape" in window.attrs), covered)


def _transposed_input(b: Builder, dy: Tensor, x: Tensor, w: Tensor, *bias: Tensor, **attrs: Any) -> Tensor:
    window = _window(b, attrs, x, w)
    return window.slide("Conv", _uncropped(window, dy, x, w), w)


def _transposed_weight(b: Builder, dy: Tensor, x: Tensor, w: Tensor, *bias: Tensor, **attrs: Any) -> Tensor:
    window = _window(b, attrs, x, w)
    return window.correlate(_uncropped(window, dy, x, w), x)


def _window(b: Builder, attrs: dict[str, Any], x: Tensor, w: Tensor) -> Window:
    return Window(b, (w.rank or rank_of(x)) - 2, attrs)


@gradient("Conv", "ConvTranspose")
def conv(b: Builder, dy: Tensor, y: Tensor, x: Tensor, w: Tensor, *bias: Tensor, node: Node, **attrs: Any) -> Terms:
    of_x, of_w = (_conv_input, _conv_weight) if node.op == "Conv" else (_transposed_input, _transposed_weight)
    return (
        fused(b, node, dy, 0, of_x),
        fused(b, node, dy, 1, of_w),
        lambda: sum_per_channel(b, dy, w.rank or rank_of(x)),
    )


def _spread_over_windows(window: Window, dy: Tensor, x: Tensor) -> Tensor:
    """For each element of `x`, the sum of `dy` over the windows that hold it."""
    b = window.b
    planes = b.Reshape(dy, b.Concat(b.constant([-1, 1]), b.Shape(dy, start=2), axis=0))
    return reshape_like(b, window.spread(planes, _box(window, dy), sizes(b, x, 2)), x)


def _box(window: Window, like: Tensor) -> Tensor:
    return window.b.Expand(window.b.like(1, like), [1, 1, *window.attrs["kernel_shape"]])


def _average_pool(b: Builder, dy: Tensor, x: Tensor, *, count_include_pad: int = 0, **attrs: Any) -> Tensor:
    window = Window(b, len(attrs["kernel_shape"]), attrs)
    size = sizes(b, x, 2)
    covered = window.covered(sizes(b, dy, 2), b.constant(attrs["kernel_shape"]))
    if not count_include_pad:
        offset, counted = window.leading(b.Sub(covered, size)), size
    else:  # what ceil_mode adds beyond the padding is never counted
        offset = b.constant([0] * window.rank)
        padding = np.add(window.pads[: window.rank], window.pads[window.rank :])
        counted = covered if window.auto_pad.startswith("SAME") else b.Add(size, padding)
    ones = b.Expand(b.like(1, dy), b.Concat(b.constant([1, 1]), counted, axis=0))
    counts = window.slide("Conv", window.shift(ones, offset, covered), _box(window, dy))
    return _spread_over_windows(window, divide_or_zero(b, dy, counts), x)


@gradient("AveragePool")
def average_pool(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, node: Node, **attrs: Any) -> Terms:
    return fused(b, node, dy, 0, _average_pool)


@gradient("LpPool", "GlobalLpPool", wide=True)
def lp_pool(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, p: int = 2, **attrs: Any) -> Terms:
    share = divide_or_zero(b, dy, b.Pow(y, b.like(p - 1, y)))
    if attrs:
        share = _spread_over_windows(Window(b, len(attrs["kernel_shape"]), attrs), share, x)
    return lambda: b.Mul(share, b.Mul(b.Sign(x), b.Pow(b.Abs(x), b.like(p - 1, x))))


@gradient("MaxPool")
def max_pool(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, storage_order: int = 0, **attrs: Any) -> Terms:
    return lambda: scatter_sum(b, dy, b.node("MaxPool", [x], 2, **attrs)[1], x)


def _image_to_columns(b: Builder, dy: Tensor, x: Tensor, image: Tensor, block: Tensor, **attrs: Any) -> Tensor:
    area = b.ReduceProd(block)
    taps = b.Range(0, b.Squeeze(area), 1)
    identity = b.CastLike(b.Equal(b.Unsqueeze(taps, [1]), taps), dy)
    filters = b.Reshape(identity, b.Concat(area, b.constant([1]), block, axis=0))
    return reshape_like(b, b.Conv(b.Reshape(dy, b.Concat(b.constant([-1, 1]), image, axis=0)), filters, **attrs), x)


@gradient("Col2Im", operands=[0])
def col2im(b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, **attrs: Any) -> Terms:
    return fused(b, node, dy, 0, _image_to_columns)
