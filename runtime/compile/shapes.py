"""Abstract inputs, from the few sizes that a user states."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...graph import Model, Tensor
from ...graph.errors import InputError, suggestion
from ...graph.ir import is_fixed
from ...graph.listing import type_text
from ..dispatch.inputs import check_array

Shapes = Mapping[str, int | Sequence[int] | Any]


def abstract_inputs(model: Model, shapes: Shapes) -> dict[str, Any]:
    """The required inputs' types. `shapes` gives inputs' shapes, or sizes of named axes; the rest follow by name.

    An array in place of a shape is an example of that input, and is returned as it is.
    """
    inputs = {tensor.name: tensor for tensor in model.required_inputs}
    arrays = {name: x for name, x in shapes.items() if hasattr(x, "shape") and (x.shape or name in inputs)}
    examples = {name: check_array(inputs[name], x) for name, x in arrays.items() if name in inputs}
    shapes = {**shapes, **{name: x.shape for name, x in arrays.items()}}
    axes = {size for tensor in inputs.values() for size in tensor.shape or () if isinstance(size, str)}
    stated = {name: _sizes_of(name, shape) for name, shape in shapes.items()}
    bound: dict[Any, int] = {}
    for name, sizes in stated.items():
        if name in inputs:
            _check_shape(inputs[name], sizes)
            bound = {**{k: v for k, v in zip(inputs[name].shape or (), sizes) if k in axes}, **bound}
        elif name in axes and len(sizes) == 1:
            bound[name] = sizes[0]
        elif name in axes:
            raise InputError(f"the axis {name!r} takes one size; found {list(sizes)}")
        else:
            hint = suggestion(name, [*inputs, *sorted(axes)]) or f" Its inputs are {list(inputs)}."
            raise InputError(f"the model has no input or axis {name!r}.{hint}")
    return {name: _abstract(tensor, stated.get(name), bound) for name, tensor in inputs.items()} | examples


def _sizes_of(name: str, shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise InputError(f"the shape of {name!r} must be sizes from 0 up, such as (8, 128); found {shape!r}")
    return tuple(map(int, sizes))


def _check_shape(tensor: Tensor, sizes: tuple[int, ...]) -> None:
    declared = sizes if tensor.shape is None else tensor.shape
    if len(declared) != len(sizes) or any(isinstance(a, int) and a != b for a, b in zip(declared, sizes)):
        raise InputError(f"input {tensor.name!r}: expected the shape {list(declared)}, found {list(sizes)}")


def _abstract(tensor: Tensor, stated: tuple[int, ...] | None, bound: Mapping[Any, int]) -> jax.ShapeDtypeStruct:
    if tensor.dtype is None or tensor.dtype == object:
        raise InputError(f"input {tensor.name!r} is {type_text(tensor)}, which is not a numeric tensor")
    if stated is not None:
        return jax.ShapeDtypeStruct(stated, tensor.dtype)
    shape = [bound.get(size, size) for size in ((None,) if tensor.shape is None else tensor.shape)]
    if not is_fixed(shape):
        raise InputError(f"input {tensor.name!r} is {type_text(tensor)}; give its shape, as in {tensor.name}=8x128")
    return jax.ShapeDtypeStruct(shape, tensor.dtype)
