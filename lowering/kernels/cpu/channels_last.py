"""The convolution that the ChannelsLast pass emits, in whichever form is fastest on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...ops.numerics import widened
from ...ops.windows import Window
from ...registry import lowers
from ...tracing.context import Array
from . import winograd

# Copying out the patches pays where a stride keeps them few, and where XLA's own kernel has too little to sum.
_MIN_STRIDED_DEPTH = 64
_MAX_SHALLOW_PATCH = 64


@lowers("suture.ArrangeFilters")
def arrange_filters(xp: Any, w: Array, *, form: str) -> Array:
    return winograd.transformed(xp, w) if form == "winograd" else xp.transpose(w, (*range(2, w.ndim), 1, 0))


@lowers("suture.ChannelsLastConv")
def channels_last_conv(
    x: Array,
    w: Array,
    *,
    form: str | None = None,
    tiled: int = 0,
    group: int = 1,
    kernel_shape: Any = None,
    **geometry: Any,
) -> Array:
    """Without a `form`, `w` is as ONNX has it. `tiled` asks for Winograd's method."""
    if tiled:
        return winograd.convolve(x, w, Window.over(x.shape[1:-1], (3, 3), **geometry).padding)
    taps = w if form else arrange_filters(jnp, w, form="taps")
    window, channels = Window.over(x.shape[1:-1], taps.shape[:-2], **geometry), taps.shape[-1]
    positions = len(x) * math.prod(window.output_sizes(x.shape[1:-1]))
    if window.is_small and group == channels == x.shape[-1]:
        y: Array = sum(view * taps[*tap, 0] for tap, view in _views(widened(x), window).items())
        return y.astype(x.dtype)
    if window.is_small and group == 1 and positions < channels and not form:
        # XLA would first transpose the weights, and here the patches are the smaller of the two.
        patches = jax.lax.optimization_barrier(jnp.stack(list(_views(x, window).values()), -2)).swapaxes(-1, -2)
        return jax.lax.collapse(jax.lax.optimization_barrier(patches), -2) @ jax.lax.collapse(w, 1).T
    is_deep_and_strided = max(window.strides) > 1 and x.shape[-1] >= _MIN_STRIDED_DEPTH
    is_shallow = math.prod(taps.shape[:-1]) <= min(channels, _MAX_SHALLOW_PATCH)
    if window.is_small and group == 1 and (positions < channels or is_deep_and_strided or is_shallow):
        return _patches(x, window) @ taps.reshape(-1, channels)
    last = (0, x.ndim - 1, *range(1, x.ndim - 1))
    layouts = jax.lax.ConvDimensionNumbers(last, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), last)
    return jax.lax.conv_general_dilated(x, taps, window.strides, window.padding, None, window.dilations, layouts, group)


def _patches(x: Array, window: Window) -> Array:
    """Each window's elements in a row. Joining them axis by axis moves longer runs at a time."""
    steps = window.output_sizes(x.shape[1:-1])
    x = jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *((*ends, 0) for ends in window.padding), (0, 0, 0)])
    for axis in reversed(range(len(steps))):
        starts = range(0, window.spans[axis], window.dilations[axis])
        reach = (steps[axis] - 1) * window.strides[axis] + 1
        parts = [jax.lax.slice_in_dim(x, start, start + reach, window.strides[axis], axis + 1) for start in starts]
        x = jax.lax.optimization_barrier(jnp.concatenate(parts, -1))
    return x


def _views(x: Array, window: Window) -> dict[tuple[int, ...], Array]:
    """What each tap reads as the window slides. The channels pass for one more spatial axis."""
    wider = Window((*window.shape, 1), (*window.strides, 1), (*window.dilations, 1), (*window.padding, (0, 0)))
    return {tap[:-1]: view[:, 0] for tap, view in wider.views(x[:, None], 0).items()}
