"""Normalizations."""

import jax
import jax.numpy as jnp

from ...graph import dtypes
from ..context import Array
from ..registry import lowers


@lowers("LayerNormalization")
def layer_normalization(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, ...]:
    axes = tuple(range(axis % x.ndim, x.ndim))
    stash = dtypes.from_onnx(stash_type)
    wide = x.astype(jnp.promote_types(x.dtype, stash))
    mean = wide.mean(axes, keepdims=True)
    inverse_deviation = jax.lax.rsqrt(jnp.square(wide - mean).mean(axes, keepdims=True) + epsilon)
    y = ((wide - mean) * inverse_deviation).astype(x.dtype) * scale
    return y if bias is None else y + bias, mean.astype(stash), inverse_deviation.astype(stash)
