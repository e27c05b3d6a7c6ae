"""Ops that draw random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array, current, is_known, node_number, random_key


def _drawn_type(dtype: np.dtype) -> type:
    return np.float64 if dtype == np.float64 else np.float32


def _uniform(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    """From 0 up to 1. JAX's own 64-bit draws cannot be lowered inside a caller's 32-bit `jit`."""
    if dtype != np.float64:
        return jax.random.uniform(key, tuple(shape), dtype)
    high, low = jax.random.bits(key, (2, *shape), np.uint32)
    return high.astype(dtype) * 2.0**-32 + (low >> 12).astype(dtype) * 2.0**-52


def _normal(key: Array, shape: Sequence[int], dtype: Any) -> Array:
    if dtype != np.float64:
        return jax.random.normal(key, tuple(shape), dtype)
    # By Box and Muller, since a 64-bit `erf_inv` has the same fault from jax 0.12.
    radius, turn = _uniform(key, (2, *shape), dtype)
    return jnp.sqrt(-2 * jnp.log1p(-radius)) * jnp.cos(2 * math.pi * turn)


@lowers("RandomNormal")
def random_normal(
    *, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Array:
    wanted = dtypes.from_onnx(dtype)
    return (mean + scale * _normal(random_key(seed), shape, _drawn_type(wanted))).astype(wanted)


@lowers("RandomUniform")
def random_uniform(
    *, shape: list[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Array:
    return low + (high - low) * _uniform(random_key(seed), shape, dtypes.from_onnx(dtype))


@lowers("RandomNormalLike", hints=["x"])
def random_normal_like(x: Array, *, dtype: int | None = None, **attrs: float) -> Array:
    return random_normal(shape=x.shape, dtype=dtype or dtypes.to_onnx(x.dtype), **attrs)


@lowers("RandomUniformLike", hints=["x"])
def random_uniform_like(x: Array, *, dtype: int | None = None, **attrs: float) -> Array:
    return random_uniform(shape=x.shape, dtype=dtype or dtypes.to_onnx(x.dtype), **attrs)


@lowers("Bernoulli")
def bernoulli(p: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    drawn = _uniform(random_key(seed), p.shape, _drawn_type(p.dtype)) < p.astype(_drawn_type(p.dtype))
    return drawn.astype(dtypes.from_onnx(dtype) if dtype else p.dtype)


@lowers("Multinomial")
def multinomial(logits: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    # By the inverse of the distribution function: the Gumbel trick would draw a number per sample and class.
    totals = jnp.cumsum(jax.nn.softmax(logits.astype(_drawn_type(logits.dtype))), axis=1)
    draws = 1 - _uniform(random_key(seed), (len(logits), sample_size), totals.dtype)
    return jax.vmap(jnp.searchsorted)(totals, draws * totals[:, -1:]).astype(dtypes.from_onnx(dtype))


@lowers("Dropout", hints=["x", "ratio", "training_mode"])
def dropout(
    x: Array, ratio: Array = None, training_mode: Array = None, *, seed: int | None = None
) -> tuple[Array, ...]:
    ratio = np.float32(0.5) if ratio is None else ratio
    if training_mode is None or any(is_known(switch) and not switch for switch in (training_mode, ratio)):
        return x, jnp.ones(x.shape, bool)
    xp = np if is_known(ratio) and is_known(training_mode) else jnp
    ratio = xp.where(training_mode, ratio.astype(_drawn_type(x.dtype)), 0).reshape(())
    mask = _hashed_bits(_mask_key(seed), x.shape) >> 8 >= (ratio * 2**24).astype(np.uint32)
    scaled = jnp.asarray(x, ratio.dtype) * (1 / (1 - ratio))
    return jnp.where(mask, scaled, 0).astype(x.dtype), mask


def _mask_key(seed: int | None) -> Array:
    if not current().target.compiles_each_kernel:
        return jax.random.key_data(random_key(seed))
    # Threefry would be a hundred more instructions to compile for each node. Behind the barriers all nodes look alike,
    # so that equal layers share their kernels.
    key, number = jax.lax.optimization_barrier((current().key, np.uint32(node_number(seed))))
    words = _mixed(key[0] ^ number * np.array([1, 0x9E3779B1], np.uint32), key[1])
    return jax.lax.optimization_barrier(words)


def _mixed(bits: Array, salt: Array) -> Array:
    """MurmurHash3's finalizer."""
    bits = ((bits ^ bits >> 16) * np.uint32(0x85EBCA6B)) ^ salt
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


def _hashed_bits(key: Array, shape: tuple[int, ...]) -> Array:
    """32 bits for each element: a hash of its keyed position.

    XLA fuses these few operations into their reader. JAX's own generators run as a loop over the whole array on CPU.
    """
    offset, salt = key
    return _mixed(jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape) * np.uint32(0x9E3779B1) + offset, salt)
