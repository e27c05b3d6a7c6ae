"""Matrix products."""

import jax.numpy as jnp

from ..context import Array
from ..registry import lowers
from .numerics import rounds_once


@lowers("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    rows = a.mT if transA and a.ndim > 1 else a
    # For a single row, XLA would carry out a transpose of `b` that is written as one.
    y = _scaled(jnp.inner(rows, b) if transB else matmul(rows, b), alpha)
    return (y if c is None or beta == 0 else y + jnp.broadcast_to(_scaled(c, beta), y.shape)).astype(a.dtype)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else factor * x  # integers stay exact


@lowers("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@lowers("Det")
@rounds_once
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
