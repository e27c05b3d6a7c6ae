"""Checks a batch, and divides one that a model with a fixed batch size cannot take whole."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...graph import Tensor
from ...graph.errors import InputError
from ..dispatch.inputs import check_inputs
from .criteria import Arrays


def checked_parts(declared: Sequence[Tensor], inputs: Arrays, labels: Any = None) -> list[tuple[Arrays, Any]]:
    """The batch with its inputs checked: in one part, or in as many as it has times the model's fixed batch size."""
    size, found = _fixed_size(declared, inputs)
    if size == found:
        return [(check_inputs(declared, inputs), labels)]
    if found % size or not found:
        raise InputError(f"the model's batch size is fixed at {size}: expected a multiple of that, found {found}")
    for array in jax.tree.leaves(labels):
        if array.shape[:1] != (found,):
            raise InputError(f"labels: expected {found} along the first axis, found the shape {list(array.shape)}")

    def part(array: Any, start: int) -> Any:
        return array[start : start + size] if np.shape(array)[:1] == (found,) else array

    return [
        (
            check_inputs(declared, {name: part(array, start) for name, array in inputs.items()}),
            jax.tree.map(lambda array, start=start: part(array, start), labels),
        )
        for start in range(0, found, size)
    ]


def _fixed_size(declared: Sequence[Tensor], inputs: Arrays) -> tuple[int, int]:
    """The declared and the fed batch size, if they differ, and differ in the same way for every input."""
    pairs = {
        (tensor.shape[0], np.shape(inputs[tensor.name])[0])
        for tensor in declared
        if tensor.shape and isinstance(tensor.shape[0], int) and tensor.name in inputs
        if np.ndim(inputs[tensor.name]) == len(tensor.shape)
    }
    differing = [(size, found) for size, found in pairs if size != found]
    if len(differing) != 1 or differing[0][0] < 1 or (differing[0][0],) * 2 in pairs:
        return 0, 0
    return differing[0]
