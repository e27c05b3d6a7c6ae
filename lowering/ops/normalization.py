"""Normalizations. Statistics are kept in at least float32."""

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array
from .numerics import per_channel, root, rounds_once, widened
from .pooling import window_sums
from .windows import Window


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    mean, variance = _moments(x, axes)
    return (x - mean) * jax.lax.rsqrt(variance + epsilon)


def _stash_dtype(stash_type: int) -> np.dtype:
    return dtypes.from_onnx(stash_type or 1)  # some exporters take it for a flag


def _stashed(x: Array, stash_type: int) -> Array:
    return widened(x.astype(jnp.promote_types(x.dtype, _stash_dtype(stash_type))))


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return tuple(range(axis % x.ndim, x.ndim))


@lowers("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, ...]:
    wide, stash = _stashed(x, stash_type), _stash_dtype(stash_type)
    mean, variance = _moments(wide, _axes_from(axis, x))
    inverse_deviation = jax.lax.rsqrt(variance + epsilon)
    y = ((wide - mean) * inverse_deviation).astype(x.dtype) * scale
    return y if bias is None else y + bias, mean.astype(stash), inverse_deviation.astype(stash)


@lowers("RMSNormalization")
def rms_normalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    wide = _stashed(x, stash_type)
    mean_square = jnp.square(wide).mean(_axes_from(axis, x), keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + epsilon)).astype(scale.dtype) * scale


@lowers("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    wide, running = widened(x), (mean, variance)
    if training_mode:
        mean, variance = (moment.ravel() for moment in _moments(wide, (0, *range(2, x.ndim))))
    factor = scale * jax.lax.rsqrt(widened(variance) + epsilon)
    y = ((wide - per_channel(mean, x)) * per_channel(factor, x) + per_channel(bias, x)).astype(x.dtype)
    if not training_mode:
        return (y,)
    updated = (widened(old) * momentum + new * (1 - momentum) for old, new in zip(running, (mean, variance)))
    return y, *(statistic.astype(running[0].dtype) for statistic in updated)


@lowers("InstanceNormalization")
@rounds_once
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardized(x, tuple(range(2, x.ndim)), epsilon) * per_channel(scale, x) + per_channel(bias, x)


@lowers("GroupNormalization")
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    groups = _stashed(x, stash_type).reshape(len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:])
    y = _standardized(groups, _axes_from(2, groups), epsilon).reshape(x.shape)
    return (y * per_channel(scale, x) + per_channel(bias, x)).astype(x.dtype)


@lowers("MeanVarianceNormalization")
@rounds_once
def mean_variance_normalization(x: Array, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    mean, variance = _moments(x, tuple(axes or range(x.ndim)))
    return (x - mean) / (root(variance, 2) + epsilon)


@lowers("LpNormalization")
@rounds_once
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    # Scaling first keeps the powers from overflowing or vanishing. XLA multiplies by the reciprocal, hence the cap.
    peak = jax.lax.stop_gradient(jnp.abs(x).max(axis, keepdims=True, initial=0))
    scaled = x / jnp.where(jnp.isfinite(peak) & (peak > 0), jnp.minimum(peak, 1 / jnp.finfo(x.dtype).tiny), 1)
    norm = root((jnp.abs(scaled) ** p).sum(axis, keepdims=True), p)
    return scaled / jnp.where(norm == 0, 1, norm)


@lowers("LRN")
@rounds_once
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    window = Window.over(x.shape[1:], [size, *[1] * (x.ndim - 2)], "SAME_UPPER")
    return x / (bias + alpha / size * window_sums(jnp.square(x)[None], window)[0]) ** beta
