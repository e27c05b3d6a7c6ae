"""Examples held in arrays, and their batches."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ...graph.errors import InputError

Batch = tuple[dict[str, np.ndarray], Any]


class Dataset:
    """Named inputs and their labels, with one example in each row.

    Args:
        labels: An array, a dict of arrays, or None if the loss needs none.
        name: What errors call it, such as its file.
    """

    def __init__(self, inputs: Mapping[str, Any], labels: Any = None, name: str = "the data") -> None:
        self.name = name
        self.inputs = {key: np.asarray(array) for key, array in inputs.items()}
        self.labels = jax.tree.map(np.asarray, labels, is_leaf=lambda value: isinstance(value, list))
        named = [*self.inputs.items(), *(("the labels", array) for array in jax.tree.leaves(self.labels))]
        lengths = {array.shape[:1] for _, array in named}
        if len(lengths) != 1 or lengths & {(), (0,)}:
            shapes = ", ".join(f"{key} {list(array.shape)}" for key, array in named) or "no arrays"
            raise InputError(f"{name}: every array needs one row for each example, at least one; found {shapes}")
        ((self._length,),) = lengths

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice | np.ndarray) -> Batch:
        return jax.tree.map(lambda array: array[rows], (self.inputs, self.labels))

    def batches(self, size: int) -> Iterator[Batch]:
        """In order. The last one may be short."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def checksum(self) -> int:
        total = 0
        for array in jax.tree.leaves((self.inputs, self.labels)):
            plain = np.ascontiguousarray(array.astype(str) if array.dtype == object else array)
            total = zlib.crc32(plain.view(np.uint8).data, total)
        return total
