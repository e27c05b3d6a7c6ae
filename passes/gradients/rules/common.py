"""Pieces that rules of several families use."""

from ....graph import Builder, Tensor
from ..registry import NotPortable


def rank_of(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise NotPortable
    return tensor.rank


def zeros_like(b: Builder, tensor: Tensor) -> Tensor:
    return b.Expand(b.like(0, tensor), b.shape(tensor))


def reshape_like(b: Builder, values: Tensor, tensor: Tensor) -> Tensor:
    return b.Reshape(values, b.shape(tensor), allowzero=1)


def swap_last_axes(b: Builder, tensor: Tensor, rank: int) -> Tensor:
    return b.Transpose(tensor, perm=[*range(rank - 2), rank - 1, rank - 2])
