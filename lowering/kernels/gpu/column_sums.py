"""Sums over a few thousand rows, such as a bias's gradient, in two steps.

XLA gives each column to a few threads, so most of the card waits. It splits such a sum itself only past 4,096 rows.
"""

import math
from typing import Any

import jax

from ....graph import dtypes
from ...ops import reductions  # noqa: F401
from ...ops.numerics import widened
from ...registry import lowers
from ...tracing.context import Array, is_traced

_ROWS = range(1024, 4097)
_PARTS = 64


def _is_of_long_columns(x: Array, axes: Array = None, **attrs: Any) -> bool:
    if axes is None or not is_traced(x) or not dtypes.is_float(x.dtype) or not 0 < axes.size < x.ndim:
        return False
    rows = math.prod(x.shape[: axes.size])
    return axes.ravel().tolist() == list(range(axes.size)) and rows in _ROWS and math.gcd(rows, _PARTS) >= 8


@lowers("ReduceSum", platform="gpu", when=_is_of_long_columns)
def column_sums(x: Array, axes: Array, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
    rows, kept = math.prod(x.shape[: axes.size]), x.shape[axes.size :]
    parts = math.gcd(rows, _PARTS)
    partial = widened(x).reshape(parts, rows // parts, *kept).sum(1)
    total = jax.lax.optimization_barrier(partial).sum(0).astype(x.dtype)  # or XLA would join the two sums again
    return total.reshape((1,) * (axes.size if keepdims else 0) + kept)
