"""Slices, gathers and scatters."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..context import Array, current, is_known, require
from ..registry import lowers

_COMBINE = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def checked(indices: Array, size: int) -> Array:
    """`indices`, required to lie in an axis of `size`. JAX alone would clamp them."""
    if indices.size:
        xp = np if is_known(indices) else jnp
        low, high = indices.min(), indices.max()
        message = f"index {{}} is out of range for an axis of size {size}"
        require((low >= -size) & (high < size), message, xp.where(high >= size, high, low))
    return indices


def _read(x: Array, index: tuple[Any, ...]) -> Array:
    if is_known(x):
        return x[index]
    # Where no error can be raised, a bad index gives NaN and not some other element.
    return x.at[index].get(mode="fill" if current().checks is None else "clip")


def _along_axis(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = checked(indices, x.shape[axis])
    return tuple(grid)


def _coordinates(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batch, *(checked(indices[..., k], x.shape[batch_dims + k]) for k in range(indices.shape[-1])))


@lowers("Slice", known=["starts", "ends", "axes", "steps"])
def slice_(xp: Any, x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
    index = [slice(None)] * x.ndim
    for k, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis, step = k if axes is None else int(axes[k]), 1 if steps is None else int(steps[k])
        # Going backward from before the first element, ONNX starts at it and Python gives nothing.
        taken = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        index[axis] = slice(taken.start, None if taken.stop < 0 else taken.stop, step) if taken else slice(0, 0)
    return x[tuple(index)]


@lowers("Gather", hints=["indices"])
def gather(xp: Any, x: Array, indices: Array, *, axis: int = 0) -> Array:
    leading = (slice(None),) * (axis % x.ndim)
    indices = checked(indices, x.shape[axis])
    return x[(*leading, int(indices))] if is_known(indices) and not indices.ndim else _read(x, (*leading, indices))


@lowers("GatherElements")
def gather_elements(xp: Any, x: Array, indices: Array, *, axis: int = 0) -> Array:
    return _read(x, _along_axis(x, indices, axis))


@lowers("GatherND")
def gather_nd(xp: Any, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return _read(x, _coordinates(x, indices, batch_dims))


@lowers("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    return getattr(x.at[_along_axis(x, indices, axis)], _COMBINE[reduction])(updates)


@lowers("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return getattr(x.at[_coordinates(x, indices)], _COMBINE[reduction])(updates)
