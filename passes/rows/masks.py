"""Arrays that stand for a whole tensor: of its rank, with size 1 along each axis where they do not vary."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

Dims = tuple[int, ...]


def full(rank: int, value: bool = True) -> np.ndarray:
    return np.full((1,) * rank, value)


def compact(mask: Any) -> np.ndarray:
    mask = np.asarray(mask)
    mask = mask[(*(slice(None if stride else 1) for stride in mask.strides), ...)]
    for axis in range(mask.ndim):
        first = mask[(*(slice(None),) * axis, slice(1))]
        if mask.shape[axis] > 1 and (mask == first).all():
            mask = first
    return mask


def spread(mask: np.ndarray, axes: Dims) -> np.ndarray:
    """True all along `axes` wherever it is true somewhere along them."""
    return np.asarray(mask.any(axes, keepdims=True))


def with_rank(mask: np.ndarray, rank: int) -> np.ndarray:
    """With leading axes of one added or dropped."""
    return mask.reshape(((1,) * rank + mask.shape)[mask.ndim :])


def collapsed(mask: np.ndarray, axis: int, count: int) -> np.ndarray:
    """With one axis in place of `count` along which it does not vary."""
    return mask.reshape(*mask.shape[:axis], 1, *mask.shape[axis + count :])


def transposed(mask: np.ndarray, order: Dims) -> np.ndarray:
    return mask.transpose(order)


def reshaped(mask: np.ndarray, old: Dims, new: Dims) -> np.ndarray:
    mask = with_rank(mask, len(old))
    source: list[int] = []
    result: list[int] = []
    for old_axes, new_axes in _matching_axes(old, new):
        varies = math.prod(mask.shape[old_axes]) > 1
        source += old[old_axes] if varies else mask.shape[old_axes]
        result += new[new_axes] if varies else [1] * len(new[new_axes])
    return np.broadcast_to(mask, source).reshape(result)


def _matching_axes(old: Dims, new: Dims) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    i = j = 0
    while i < len(old) and j < len(new):
        start_i, start_j, i, j = i, j, i + 1, j + 1
        while (have := math.prod(old[start_i:i])) != (want := math.prod(new[start_j:j])):
            i, j = (i + 1, j) if have < want else (i, j + 1)
        yield slice(start_i, i), slice(start_j, j)
    yield slice(i, None), slice(j, None)


def section(mask: np.ndarray, axis: int, start: int, stop: int) -> np.ndarray:
    return mask if mask.shape[axis] == 1 else mask.take(range(start, stop), axis)


def placed(mask: np.ndarray, axis: int, size: int, positions: np.ndarray, dims: Dims) -> np.ndarray:
    """The elements of a tensor with `size` along `axis` that are in `mask` once `positions` are taken from there."""
    before, after = mask.shape[:axis], mask.shape[axis + len(dims) :]
    return marked((*before, size, *after), (*(slice(None),) * axis, np.broadcast_to(positions % size, dims)), mask)


def marked(shape: Dims, index: tuple[Any, ...], mask: np.ndarray) -> np.ndarray:
    result = np.zeros(shape, bool)
    np.logical_or.at(result, index, mask)
    return result
