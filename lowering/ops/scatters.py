"""Scatters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array
from .indexing import along_axis, coordinates, require_within
from .numerics import chosen, is_integer, widened

Index = tuple[Array, ...]


@jax.custom_jvp
def _multiply(x: Array, index: Index, updates: Array) -> Array:
    return x.at[index].multiply(updates)


@_multiply.defjvp
def _multiply_tangent(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """JAX has no derivative for repeated indices. Each factor's is the product of the others, zeros counted apart."""
    (x, index, updates), (dx, _, d_updates) = primals, tangents
    is_zero = updates == 0
    nonzero = jnp.where(is_zero, 1, updates)
    zeros = jnp.zeros(x.shape, np.int32).at[index].add(is_zero.astype(np.int32))
    others = jnp.where(zeros[index] > is_zero, 0, _multiply(x, index, nonzero)[index] / nonzero)
    tangent = dx * _multiply(jnp.ones_like(x), index, updates)
    return _multiply(x, index, updates), tangent.at[index].add(others * d_updates)


def _average(x: Array, index: Index, updates: Array) -> Array:
    """The mean of each element and its updates. For integers it is rounded down."""
    wide = x.astype(np.int64) if is_integer(x) and x.dtype != np.uint64 else widened(x)
    totals, counts = wide.at[index].add(updates.astype(wide.dtype)), jnp.ones_like(wide).at[index].add(1)
    return (totals // counts if is_integer(x) else totals / counts).astype(x.dtype)


def _method(name: str, x: Array, index: Index, updates: Array) -> Array:
    return getattr(x.at[index], name)(updates)


_REDUCTIONS = {
    "none": functools.partial(_method, "set"),
    "add": functools.partial(_method, "add"),
    "mul": _multiply,
    "max": functools.partial(_method, "max"),
    "min": functools.partial(_method, "min"),
    "mean": _average,
}


def _scatter(x: Array, index: Index, updates: Array, reduction: str) -> Array:
    expected = (*np.broadcast_shapes(*(part.shape for part in index)), *x.shape[len(index) :])
    if updates.shape != expected:
        raise ValueError(f"expected updates of shape {list(expected)}, found {list(updates.shape)}")
    if not updates.size:
        return x
    return chosen("reduction", reduction, _REDUCTIONS)(x, index, updates)


@lowers("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return _scatter(x, along_axis(x, indices, axis), updates, reduction)


@lowers("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, coordinates(x, indices), updates, reduction)


@lowers("TensorScatter")
def tensor_scatter(cache: Array, update: Array, starts: Array = None, *, axis: int = -2, mode: str = "linear") -> Array:
    size = cache.shape[axis]
    positions = jnp.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    if chosen("mode", mode, {"linear": False, "circular": True}):
        positions %= size
    require_within(positions, 0, size, f"position {{}} is out of range for a cache of length {size}")
    rows = jnp.moveaxis(cache, axis, 1).at[jnp.arange(len(cache))[:, None], positions]
    return jnp.moveaxis(rows.set(jnp.moveaxis(update, axis, 1)), 1, axis)
