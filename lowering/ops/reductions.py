"""Reductions, running sums and searches for extremes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array
from .elementwise import quotient
from .numerics import along, as_float, first_extreme, highest, is_integer, lowest, root, rounds_once, widened

Reducer = Callable[..., Array]


def _mean(xp: Any, x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    count = math.prod(x.shape[each] for each in axis)
    total = xp.sum(x, axis, keepdims=keepdims)
    return quotient(xp, total, xp.asarray(count, total.dtype))


def _norm(xp: Any, x: Array, **over: Any) -> Array:
    squares = xp.sum(xp.square(as_float(x)), **over)
    return np.sqrt(squares) if xp is np else root(squares, 2)


def _log_sum_exp(xp: Any, x: Array, **over: Any) -> Array:
    return np.logaddexp.reduce(as_float(x), **over) if xp is np else jax.nn.logsumexp(as_float(x), **over)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda xp, x, **over: xp.sum(xp.abs(x), **over),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda xp, x, **over: xp.log(xp.sum(as_float(x), **over)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda xp, x, **over: xp.max(x, initial=lowest(x.dtype), **over),
    "ReduceMean": _mean,
    "ReduceMin": lambda xp, x, **over: xp.min(x, initial=highest(x.dtype), **over),
    "ReduceProd": lambda xp, x, **over: xp.prod(x, **over),
    "ReduceSum": lambda xp, x, **over: xp.sum(x, **over),
    "ReduceSumSquare": lambda xp, x, **over: xp.sum(x * x, **over),
}


def _reduce(
    reducer: Reducer, xp: Any, x: Array, axes: Array = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    axis = () if axes is None else tuple({range(x.ndim)[each]: None for each in axes.ravel().tolist()})
    over = axis if axis or noop_with_empty_axes else tuple(range(x.ndim))
    return reducer(xp, widened(x), axis=over, keepdims=bool(keepdims)).astype(x.dtype)


def _accumulate(
    name: str, neutral: int, xp: Any, x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0
) -> Array:
    over = axis.item()
    terms = widened(xp.flip(x, over) if reverse else x)
    if exclusive and x.size:
        terms = xp.where(along(xp.arange(x.shape[over]), over, x.ndim) == 0, neutral, xp.roll(terms, 1, over))
    results = getattr(xp, name)(terms, over, dtype=terms.dtype).astype(x.dtype)
    return xp.flip(results, over) if reverse else results


def _position(name: str, xp: Any, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    found = first_extreme(name, xp.flip(x, axis) if select_last_index else x, axis)
    found = xp.expand_dims(found, axis) if keepdims else found
    return (x.shape[axis] - 1 - found if select_last_index else found).astype(np.int64)


for _op, _reducer in _REDUCERS.items():
    lowers(_op, known=["axes"])(functools.partial(_reduce, _reducer))
lowers("CumSum", known=["axis"])(functools.partial(_accumulate, "cumsum", 0))
lowers("CumProd", known=["axis"])(functools.partial(_accumulate, "cumprod", 1))
lowers("ArgMax")(functools.partial(_position, "argmax"))
lowers("ArgMin")(functools.partial(_position, "argmin"))


@lowers("LogCumSumExp")
@rounds_once
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return jax.lax.cumlogsumexp(x, axis % x.ndim)


@lowers("TopK", known=["k"])
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    rows = jnp.moveaxis(x, axis, -1)
    if not 0 <= k.item() <= rows.shape[-1]:
        raise ValueError(f"k must be between 0 and the axis's size, {rows.shape[-1]}; found {k.item()}")
    if not rows.size or not k.item():  # XLA's GPU compiler would kill the process
        nothing = jnp.moveaxis(rows[..., : k.item()], -1, axis)
        return nothing, jnp.zeros(nothing.shape, np.int64)
    keys = rows if largest else ~rows if is_integer(x) else -rows
    # XLA ranks -0 below 0, but they are a tie, which goes to the lower index.
    _, indices = jax.lax.top_k(jax.lax.stop_gradient(jnp.where(keys == 0, 0, keys)), k.item())
    values = jnp.take_along_axis(rows, indices, -1, mode="promise_in_bounds")
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(indices, -1, axis).astype(np.int64)
