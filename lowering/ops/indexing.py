"""Slices and gathers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array, current, is_known, require
from .numerics import along


def require_within(values: Array, start: int, stop: int, message: str) -> None:
    """Fails the run unless all `values` lie in `range(start, stop)`. The `{}` in `message` is one that does not."""
    if values.size:
        xp = np if is_known(values) else jnp
        low, high = values.min().astype(np.int64), values.max().astype(np.int64)
        require((low >= start) & (high < stop), message, xp.where(high >= stop, high, low))


def checked(indices: Array, size: int) -> Array:
    """`indices`, required to lie in an axis of `size`. JAX alone would clamp them."""
    require_within(indices, -size, size, f"index {{}} is out of range for an axis of size {size}")
    return indices


@contextlib.contextmanager
def _shown_as_nan(x: Array) -> Iterator[None]:
    """A caller's `jit` cannot raise. There a gather of floats spoils only the elements that a bad index picks."""
    trace = current()
    checks = trace.checks
    if trace.target.is_callers and dtypes.is_float(x.dtype):
        trace.checks = None
    try:
        yield
    finally:
        trace.checks = checks


def _read(x: Array, index: tuple[Any, ...]) -> Array:
    if is_known(x):
        return x[index]
    # Where no error can be raised, a bad index gives NaN and not some other element.
    return x.at[index].get(mode="fill" if current().checks is None else "clip")


def along_axis(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The index that picks `indices` along `axis`, and each element's own position along the other axes."""
    others = [(size, limit) for k, (size, limit) in enumerate(zip(indices.shape, x.shape)) if k != axis % x.ndim]
    if indices.ndim != x.ndim or any(size > limit for size, limit in others):
        raise ValueError(f"the indices must have the data's rank, and be no larger outside axis {axis}")
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = checked(indices, x.shape[axis])
    return tuple(grid)


def coordinates(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batch, *(checked(indices[..., k], x.shape[batch_dims + k]) for k in range(indices.shape[-1])))


def _stop_after(last: int, step: int) -> int | None:
    return last + 1 if step > 0 else last - 1 if last else None


@lowers("Slice", known=["starts", "ends", "axes", "steps"])
def slice_(xp: Any, x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
    index = [slice(None)] * x.ndim
    for k, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis, step = k if axes is None else int(axes[k]), 1 if steps is None else int(steps[k])
        # Going backward from before the first element, ONNX starts at it and Python gives nothing.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        step = step if len(taken) > 1 else 1
        index[axis] = slice(taken[0], _stop_after(taken[-1], step), step) if taken else slice(0, 0)
    return x[tuple(index)]


@lowers("Gather", hints=["indices"])
def gather(xp: Any, x: Array, indices: Array, *, axis: int = 0) -> Array:
    leading = (slice(None),) * range(x.ndim)[axis]
    if not indices.size:  # JAX refuses an empty axis even so
        return xp.zeros((*x.shape[: len(leading)], *indices.shape, *x.shape[len(leading) + 1 :]), x.dtype)
    with _shown_as_nan(x):
        indices = checked(indices, x.shape[axis])
        return x[(*leading, int(indices))] if is_known(indices) and not indices.ndim else _read(x, (*leading, indices))


@lowers("GatherElements")
def gather_elements(xp: Any, x: Array, indices: Array, *, axis: int = 0) -> Array:
    with _shown_as_nan(x):
        return _read(x, along_axis(x, indices, axis))


@lowers("GatherND")
def gather_nd(xp: Any, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    with _shown_as_nan(x):
        return _read(x, coordinates(x, indices, batch_dims))


@lowers("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    steps = x.shape[time_axis]
    require_within(lengths, 0, steps + 1, f"a length of {{}} is out of range for {steps} steps")
    time, lengths = along(jnp.arange(steps), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    return jnp.take_along_axis(x, jnp.where(time < lengths, lengths - 1 - time, time), time_axis)
