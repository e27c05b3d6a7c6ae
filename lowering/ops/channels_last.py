"""The convolution that the ChannelsLast pass emits, in whichever form is fastest on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ..context import Array
from ..registry import lowers
from .numerics import widened
from .windows import Window


@lowers("suture.ChannelsLastConv")
def channels_last_conv(x: Array, w: Array, *, group: int = 1, kernel_shape: Any = None, **geometry: Any) -> Array:
    window = Window.over(x.shape[1:-1], w.shape[2:], **geometry)
    positions = len(x) * math.prod(window.output_sizes(x.shape[1:-1]))
    if window.is_small and group == len(w) == x.shape[-1]:
        y: Array = sum(view * w[:, 0, *tap] for tap, view in _views(widened(x), window).items())
        return y.astype(x.dtype)
    if window.is_small and group == 1 and positions < len(w):
        # XLA would first transpose the weights, and here the patches are the smaller of the two.
        patches = jax.lax.optimization_barrier(jnp.stack(list(_views(x, window).values()), -2)).swapaxes(-1, -2)
        return jax.lax.collapse(jax.lax.optimization_barrier(patches), -2) @ jax.lax.collapse(w, 1).T
    last = (0, x.ndim - 1, *range(1, x.ndim - 1))
    layouts = jax.lax.ConvDimensionNumbers(last, tuple(range(w.ndim)), last)
    return jax.lax.conv_general_dilated(x, w, window.strides, window.padding, None, window.dilations, layouts, group)


def _views(x: Array, window: Window) -> dict[tuple[int, ...], Array]:
    """What each tap reads as the window slides. The channels pass for one more spatial axis."""
    wider = Window((*window.shape, 1), (*window.strides, 1), (*window.dilations, 1), (*window.padding, (0, 0)))
    return {tap[:-1]: view[:, 0] for tap, view in wider.views(x[:, None], 0).items()}
