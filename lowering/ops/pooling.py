"""Pools."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Node
from ..registry import lowers
from ..tracing.context import Array
from .indexing import require_within
from .numerics import along, lowest, per_channel, root, rounds_once
from .windows import Window

_MAX_IDLE_TAPS = 1 << 16


def _window(x: Array, ceil_mode: int = 0, **geometry: Any) -> Window:
    window = Window.over(x.shape[2:], **geometry)
    rounded_up = window.rounded_up(x.shape[2:])
    if ceil_mode:
        if 0 in rounded_up.output_sizes(x.shape[2:]) and 0 not in x.shape[2:]:
            raise ValueError(f"the kernel spans {window.spans}, which is more than the padded input")
        return rounded_up
    # onnxruntime and ONNX's inference round toward zero, so an axis that is a little too short has one window.
    axes = zip(window.output_sizes(x.shape[2:]), window.padding, rounded_up.padding)
    return dataclasses.replace(window, padding=tuple(own if count else longer for count, own, longer in axes))


def _slide(operands: Any, initial: Any, combine: Callable[..., Any], window: Window) -> Any:
    sizes = jax.tree.leaves(operands)[0].shape[2:]
    if math.prod(window.shape) > max(_MAX_IDLE_TAPS, math.prod(2 * size for size in sizes)):
        raise ValueError(f"a kernel of {list(window.shape)} would read almost nothing but padding")
    return jax.lax.reduce_window(
        operands,
        initial,
        combine,
        (1, 1, *window.shape),
        (1, 1, *window.strides),
        ((0, 0), (0, 0), *window.padding),
        window_dilation=(1, 1, *window.dilations),
    )


def window_sums(x: Array, window: Window) -> Array:
    return _slide(x, np.zeros((), x.dtype), jax.lax.add, window)


def _spatial_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _first_of_larger(a: Array, b: Array) -> Array:
    return jnp.where((a >= b) | jnp.isnan(a), a, b)


def _better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two values with their positions, the larger, or else the earlier."""
    keeps_a = (a[0] > b[0]) | jnp.isnan(a[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return jnp.where(keeps_a, a[0], b[0]), jnp.where(keeps_a, a[1], b[1])


def _first_maxima(x: Array, window: Window) -> tuple[Array, Array]:
    """Each window's first maximum, and its position within its channel."""
    area, nothing = math.prod(x.shape[2:]), lowest(x.dtype)
    positions = jnp.arange(area, dtype=np.int32 if area < 2**31 else np.int64).reshape(1, 1, *x.shape[2:])
    if window.is_small and 0 not in window.output_sizes(x.shape[2:]):
        candidates = zip(window.views(x, nothing).values(), window.views(positions, area).values())
        maxima, found = functools.reduce(_better, candidates)
        return maxima, jnp.broadcast_to(found, maxima.shape)
    operands = jax.lax.stop_gradient(x), jnp.broadcast_to(positions, x.shape)
    _, found = _slide(operands, (np.array(nothing, x.dtype), np.array(area, positions.dtype)), _better, window)
    maxima = jnp.take_along_axis(jax.lax.collapse(x, 2), jax.lax.collapse(found, 2), 2, "fill", nothing)
    return maxima.reshape(found.shape), found


@lowers("MaxPool")
def max_pool(x: Array, *, node: Node, storage_order: int = 0, **geometry: Any) -> Any:
    window = _window(x, **geometry)
    is_channels_last = window.shape[-1] == window.strides[-1] == 1 and 0 not in window.output_sizes(x.shape[2:])
    if len(node.outputs) == 1 and is_channels_last and window.is_small:  # XLA does not vectorize its own window
        return functools.reduce(_first_of_larger, window.views(x, lowest(x.dtype)).values())
    if len(node.outputs) == 1 and max(window.dilations) == 1:  # JAX cannot differentiate this with dilations
        return _slide(x, np.array(lowest(x.dtype), x.dtype), jax.lax.max, window)
    (y, found), sizes = _first_maxima(x, window), x.shape[2:]
    if storage_order:
        found = jnp.ravel_multi_index(jnp.unravel_index(found, sizes)[::-1], sizes[::-1], "clip")
    channels = jnp.arange(math.prod(x.shape[:2]), dtype=np.int64).reshape(x.shape[:2])
    return y, per_channel(channels, x) * math.prod(sizes) + found


@lowers("AveragePool")
@rounds_once
def average_pool(x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Array:
    window = _window(x, ceil_mode, **geometry)
    # What `ceil_mode` adds is never counted.
    counted = Window.over(x.shape[2:], **geometry).padding if count_include_pad else [(0, 0)] * len(window.shape)
    counts = [
        along(window.taps_within(x.shape[2:], axis, -low, x.shape[axis + 2] + high), axis + 2, x.ndim).astype(x.dtype)
        for axis, (low, high) in enumerate(counted)
    ]
    return window_sums(x, window) / jnp.maximum(math.prod(map(jnp.asarray, counts)), 1)


@lowers("LpPool")
@rounds_once
def lp_pool(x: Array, *, p: int = 2, **geometry: Any) -> Array:
    return root(window_sums(jnp.abs(x) ** p, _window(x, **geometry)), p)


@lowers("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(_spatial_axes(x), keepdims=True)


@lowers("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(_spatial_axes(x), keepdims=True)


@lowers("GlobalLpPool")
@rounds_once
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return root((jnp.abs(x) ** p).sum(_spatial_axes(x), keepdims=True), p)


@lowers("MaxUnpool", known=["output_shape"])
def max_unpool(x: Array, indices: Array, output_shape: Array = None, **geometry: Any) -> Array:
    window = Window.over(x.shape[2:], **geometry)
    sizes = [
        (size - 1) * stride + kernel - low - high
        for size, stride, kernel, (low, high) in zip(x.shape[2:], window.strides, window.shape, window.padding)
    ]
    shape = [*x.shape[:2], *sizes] if output_shape is None else output_shape.tolist()
    require_within(indices, 0, math.prod(shape), f"index {{}} is out of range for an output of shape {shape}")
    return jnp.zeros(math.prod(shape), x.dtype).at[indices].set(x).reshape(shape)
