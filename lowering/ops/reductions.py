"""Reductions and running sums."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ..context import Array
from ..registry import lowers

Reducer = Callable[..., Array]


def lowest(dtype: Any) -> Any:
    return False if dtype == jnp.bool else jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -jnp.inf


def highest(dtype: Any) -> Any:
    return True if dtype == jnp.bool else jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.inf


_REDUCERS: dict[str, Reducer] = {
    "ReduceMax": lambda xp, x, **over: xp.max(x, initial=lowest(x.dtype), **over),
    "ReduceMean": lambda xp, x, **over: xp.mean(x, **over),
    "ReduceMin": lambda xp, x, **over: xp.min(x, initial=highest(x.dtype), **over),
    "ReduceProd": lambda xp, x, **over: xp.prod(x, **over),
    "ReduceSum": lambda xp, x, **over: xp.sum(x, **over),
}


def _reduce(
    reducer: Reducer, xp: Any, x: Array, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    axis = () if axes is None else tuple(axes.ravel().tolist())
    over = axis if axis or noop_with_empty_axes else None
    return reducer(xp, x, axis=over, keepdims=bool(keepdims)).astype(x.dtype)


for _op, _reducer in _REDUCERS.items():
    lowers(_op, known=["axes"])(functools.partial(_reduce, _reducer))


@lowers("CumSum", known=["axis"])
def cum_sum(xp: Any, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    along = axis.item()
    x = xp.flip(x, along) if reverse else x
    if exclusive and x.size:
        x = xp.roll(x, 1, along)
        x = xp.where(xp.indices(x.shape, sparse=True)[along] == 0, xp.zeros((), x.dtype), x)
    sums = xp.cumsum(x, along, dtype=x.dtype)
    return xp.flip(sums, along) if reverse else sums
