"""The convolution that the ChannelsLast pass emits, in whichever form is fastest on a CPU."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ..context import Array
from ..registry import lowers
from .windows import Window

# Past this, unrolling a window costs more to compile than it saves.
_MAX_TAPS = 49


@lowers("suture.ChannelsLastConv")
def channels_last_conv(x: Array, w: Array, *, group: int = 1, kernel_shape: Any = None, **geometry: Any) -> Array:
    window = Window.over(x.shape[1:-1], w.shape[2:], **geometry)
    positions = len(x) * math.prod(window.output_sizes(x.shape[1:-1]))
    if math.prod(window.shape) <= _MAX_TAPS and group == 1 and positions < len(w):
        # XLA would first transpose the weights, and here the patches are the smaller of the two.
        patches = jax.lax.optimization_barrier(jnp.stack(_taps(x, window), -2)).swapaxes(-1, -2)
        return jax.lax.collapse(jax.lax.optimization_barrier(patches), -2) @ jax.lax.collapse(w, 1).T
    last = (0, x.ndim - 1, *range(1, x.ndim - 1))
    layouts = jax.lax.ConvDimensionNumbers(last, tuple(range(w.ndim)), last)
    return jax.lax.conv_general_dilated(x, w, window.strides, window.padding, None, window.dilations, layouts, group)


def _taps(x: Array, window: Window) -> list[Array]:
    """For each position in the window, what it reads from `x` as the window slides."""
    counts = window.output_sizes(x.shape[1:-1])
    padded = jnp.pad(x, [(0, 0), *window.padding, (0, 0)])
    taps = []
    for starts in itertools.product(*(range(0, span, step) for span, step in zip(window.spans, window.dilations))):
        ends = [start + (count - 1) * stride + 1 for start, count, stride in zip(starts, counts, window.strides)]
        taps.append(jax.lax.slice(padded, (0, *starts, 0), (len(x), *ends, x.shape[-1]), (1, *window.strides, 1)))
    return taps
