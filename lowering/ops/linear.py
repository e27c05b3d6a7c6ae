"""Matrix products."""

import jax
import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array, current
from .numerics import rounds_once

_FEW_ROWS = 32


@lowers("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    rows = a.mT if transA and a.ndim > 1 else a
    y = _scaled(_times_transposed(rows, b) if transB else matmul(rows, b), alpha)
    return (y if c is None or beta == 0 else y + jnp.broadcast_to(_scaled(c, beta), y.shape)).astype(a.dtype)


def _times_transposed(rows: Array, matrix: Array) -> Array:
    if current().target.platform == "cpu" and rows.ndim == 2 and 1 < len(rows) <= _FEW_ROWS < min(matrix.shape) // 8:
        # XLA repacks a product's right side in each call, so the small operand goes there.
        return jax.lax.optimization_barrier(matrix @ jax.lax.optimization_barrier(rows.T)).T
    return jnp.inner(rows, matrix)  # for a single row, XLA would carry out a transpose that is written as one


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else factor * x  # integers stay exact


@lowers("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    dtype = operands[0].dtype
    if dtype.itemsize == 1:  # a GPU's short int8 products are wrong; wider sums wrap around to the same bits
        operands = tuple(operand.astype(jnp.int64) for operand in operands)
    return jnp.einsum(equation.replace(" ", ""), *operands).astype(dtype)


@lowers("Det")
@rounds_once
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
