"""Matrix products."""

import jax.numpy as jnp

from ..context import Array
from ..registry import lowers


@lowers("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    y = alpha * matmul(a.T if transA else a, b.T if transB else b)
    return (y if c is None or beta == 0 else y + beta * c).astype(a.dtype)


@lowers("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation, *operands)
