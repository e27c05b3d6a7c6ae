"""Convolutions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array
from .numerics import per_channel
from .windows import Window, halves


def conv_window(x: Array, w: Array, *, group: int = 1, kernel_shape: Any = None, **geometry: Any) -> Window:
    """The window of a Conv whose operands fit each other."""
    window = Window.over(x.shape[2:], w.shape[2:], **geometry)
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"expected {w.shape[1] * group} input channels, found {x.shape[1]}")
    if 0 in window.output_sizes(x.shape[2:]):
        raise ValueError(f"the kernel spans {window.spans}, which is more than the padded input")
    return window


def with_bias(y: Array, bias: Array) -> Array:
    return y if bias is None else y + per_channel(bias, y)


@lowers("Conv")
def conv(x: Array, w: Array, bias: Array = None, *, group: int = 1, **geometry: Any) -> Array:
    window = conv_window(x, w, group=group, **geometry)
    y = jax.lax.conv_general_dilated(
        x, w, window.strides, window.padding, rhs_dilation=window.dilations, feature_group_count=group
    )
    return with_bias(y, bias)


def _pad_spatial(x: Array, widths: Sequence[tuple[int, int, int]]) -> Array:
    return jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *widths])


def _spread(x: Array, w: Array, window: Window, group: int) -> Array:
    """A transposed convolution with nothing cropped, and up to a stride of zeros at the end of each axis.

    Each phase of the stride is a plain convolution. Inserting zeros into `x` would multiply the work by the strides.
    """
    rank, strides, channels = len(window.shape), window.strides, w.shape[1] * group
    taps = [-(-span // stride) for span, stride in zip(window.spans, strides)]
    w = _pad_spatial(w, [(0, -span % s, d - 1) for span, s, d in zip(window.spans, strides, window.dilations)])
    w = w.reshape(group, len(w) // group, w.shape[1], *itertools.chain(*zip(taps, strides)))
    w = w.transpose(0, 2, *range(4, w.ndim, 2), 1, *range(3, w.ndim, 2))
    w = jnp.flip(w.reshape(channels * math.prod(strides), -1, *taps), tuple(range(2, rank + 2)))
    y = jax.lax.conv_general_dilated(x, w, [1] * rank, [(n - 1, n - 1) for n in taps], feature_group_count=group)
    steps = y.shape[2:]
    y = y.reshape(len(x), channels, *strides, *steps)
    y = y.transpose(0, 1, *itertools.chain(*((2 + rank + axis, 2 + axis) for axis in range(rank))))
    return y.reshape(len(x), channels, *np.multiply(steps, strides))


@lowers("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **geometry: Any,
) -> Array:
    sizes = np.array(x.shape[2:])
    window = Window.over(x.shape[2:], w.shape[2:], auto_pad, **geometry)
    full = (sizes - 1) * window.strides + window.spans + (output_padding or 0)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(sizes) :] if output_shape else (sizes * window.strides).tolist()
        starts = [halves(max(total, 0), auto_pad)[0] for total in (full - wanted).tolist()]
    else:
        wanted, starts = (full - np.sum(window.padding, 1)).tolist(), [low for low, _ in window.padding]
    y = _spread(x, w, window, group)
    y = _pad_spatial(y, [(-start, start + size - has, 0) for start, size, has in zip(starts, wanted, y.shape[2:])])
    return with_bias(y, bias)


@lowers("Col2Im", known=["image_shape", "block_shape"])
def col2im(columns: Array, image_shape: Array, block_shape: Array, **geometry: Any) -> Array:
    sizes, block = image_shape.tolist(), block_shape.tolist()
    window = Window.over(sizes, block, **geometry)
    channels = columns.shape[1] // math.prod(block)
    blocks = columns.reshape(len(columns), channels, *block, *window.output_sizes(sizes))
    image = jnp.zeros((len(columns), channels, *sizes), columns.dtype)
    places = image.at[:, :, *window.positions(sizes)]
    return (places.max if columns.dtype == bool else places.add)(blocks, mode="drop", wrap_negative_indices=False)
