"""Matrix products whose plain form is slow on a CPU."""

from typing import Any

import jax

from ...ops.linear import finish_gemm
from ...registry import lowers
from ...tracing.context import Array

_FEW_ROWS = 32


def _has_few_rows(a: Array, b: Array, c: Array = None, *, transA: int = 0, transB: int = 0, **_: Any) -> bool:
    return bool(transB) and a.ndim == 2 and 1 < a.shape[1 if transA else 0] <= _FEW_ROWS < min(b.shape) // 8


@lowers("Gemm", platform="cpu", when=_has_few_rows)
def gemm_of_few_rows(a: Array, b: Array, c: Array = None, *, transA: int = 0, transB: int, **factors: float) -> Array:
    """XLA repacks a product's right side in each call, so the small operand goes there."""
    columns = jax.lax.optimization_barrier(a if transA else a.T)
    return finish_gemm(jax.lax.optimization_barrier(b @ columns).T, c, **factors).astype(a.dtype)
