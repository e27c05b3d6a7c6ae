"""Ops whose output size depends on data. Each computes that size, and asks to know it, which cuts the graph."""

import jax.numpy as jnp
import numpy as np

from ..context import Array, known
from ..registry import lowers


def _true_positions(mask: Array) -> Array:
    return jnp.flatnonzero(mask, size=int(known(jnp.count_nonzero(mask))))


@lowers("NonZero")
def non_zero(x: Array) -> Array:
    positions = _true_positions(x != 0)
    if not x.ndim or not positions.size:
        return jnp.zeros((x.ndim, positions.size), np.int64)
    return jnp.stack(jnp.unravel_index(positions, x.shape))


@lowers("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    length = x.size if axis is None else x.shape[axis]
    return jnp.take(x, _true_positions(condition[:length]), axis)
