"""Matrix products."""

import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array
from .numerics import rounds_once


@lowers("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Array:
    rows = a.mT if transA and a.ndim > 1 else a
    # For a single row, XLA would carry out a transpose that is written as one.
    y = jnp.inner(rows, b) if transB else matmul(rows, b)
    return finish_gemm(y, c, alpha, beta).astype(a.dtype)


def finish_gemm(product: Array, c: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    y = _scaled(product, alpha)
    return y if c is None or beta == 0 else y + jnp.broadcast_to(_scaled(c, beta), y.shape)


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else factor * x  # integers stay exact


@lowers("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    dtype = operands[0].dtype
    if dtype.itemsize == 1:  # some of a GPU's int8 products are wrong; wider sums wrap around to the same bits
        operands = tuple(operand.astype(jnp.int64) for operand in operands)
    return jnp.einsum(equation.replace(" ", ""), *operands).astype(dtype)


@lowers("Det")
@rounds_once
def det(x: Array) -> Array:
    return jnp.linalg.det(x)
