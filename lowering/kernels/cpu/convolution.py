"""The convolutions that a CPU does faster as something else."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ...ops.convolution import conv_window, with_bias
from ...ops.numerics import per_channel, widened
from ...registry import lowers
from ...tracing.context import Array


def _is_depthwise(x: Array, w: Array, bias: Array = None, *, group: int = 1, **geometry: Any) -> bool:
    return group == len(w) == x.shape[1] and conv_window(x, w, group=group, **geometry).is_small


@lowers("Conv", platform="cpu", when=_is_depthwise)
def depthwise(x: Array, w: Array, bias: Array = None, **attrs: Any) -> Array:
    """Each channel alone, as a weighted sum of shifted images. XLA's own kernel is far slower."""
    views = conv_window(x, w, **attrs).views(widened(x), 0)
    y: Array = sum(view * per_channel(w[:, 0, *tap], x) for tap, view in views.items())
    return with_bias(y.astype(x.dtype), bias)


def _is_pointwise(x: Array, w: Array, bias: Array = None, *, group: int = 1, **geometry: Any) -> bool:
    return group == math.prod(w.shape[2:]) == 1 and not any(map(any, conv_window(x, w, **geometry).padding))


@lowers("Conv", platform="cpu", when=_is_pointwise)
def pointwise(x: Array, w: Array, bias: Array = None, **attrs: Any) -> Array:
    """A 1x1 convolution as a matrix product, for which XLA has much better kernels."""
    x = jax.lax.slice(x, [0] * x.ndim, x.shape, (1, 1, *conv_window(x, w, **attrs).strides))
    rows, columns = w.reshape(w.shape[:2]), jax.lax.collapse(x, 2)
    if columns.shape[2] > columns.shape[1]:  # copying the weights for each example beats transposing the images
        y = jnp.einsum("noc,ncs->nos", jnp.broadcast_to(rows, (len(x), *rows.shape)), columns)
    else:
        y = jnp.einsum("oc,ncs->nos", rows, columns)
    return with_bias(y.reshape(len(x), len(w), *x.shape[2:]), bias)
