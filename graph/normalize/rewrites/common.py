"""Pieces that rewrites of several families use."""

import numpy as np

from ...builder import Builder, Operand
from ...ir import Tensor
from .registry import UnknownType


def rank_of(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise UnknownType
    return tensor.rank


def dtype_of(tensor: Tensor) -> np.dtype:
    if tensor.dtype is None:
        raise UnknownType
    return np.dtype(tensor.dtype)


def plus(b: Builder, x: Tensor, *terms: Tensor | None) -> Tensor:
    """`x` plus those of `terms` that are given."""
    for term in terms:
        x = x if term is None else b.Add(x, term)
    return x


def scaled(b: Builder, x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else b.Mul(x, factor)


def size_of(b: Builder, x: Tensor, axis: int) -> Tensor:
    """The size of an axis, as a vector of one element."""
    return b.Shape(x, start=axis, end=axis + 1 or None)


def positions(b: Builder, size: Tensor) -> Tensor:
    """0, 1, ... up to the one element of `size`."""
    return b.Range(0, b.Squeeze(size), 1)


def join(b: Builder, *sizes: Operand) -> Tensor:
    """A shape, from vectors of sizes."""
    return b.Concat(*sizes, axis=0)


def split_heads(b: Builder, x: Tensor, heads: int) -> Tensor:
    """[batch, sequence, heads * size] as [batch, heads, sequence, size]. The sequence may be empty."""
    shape = join(b, b.Shape(x, end=2), [heads], b.Div(size_of(b, x, 2), heads))
    return b.Transpose(b.Reshape(x, shape, allowzero=1), perm=[0, 2, 1, 3])


def merge_heads(b: Builder, x: Tensor) -> Tensor:
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])
