"""Checks what a caller feeds against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..graph import Constant, Tensor
from ..graph.errors import InputError, abridged, suggestion
from ..graph.listing import type_text


def check_inputs(declared: Sequence[Tensor], feed: Mapping[str, Any]) -> dict[str, Any]:
    """`feed` as NumPy or JAX arrays, in the model's order."""
    if not isinstance(feed, Mapping):
        names = [tensor.name for tensor in declared if not isinstance(tensor, Constant)]
        raise InputError(f"expected a dict with the inputs {names}, found {type(feed).__name__}")
    checked = {tensor.name: check_array(tensor, feed[tensor.name]) for tensor in declared if tensor.name in feed}
    if len(checked) < len(feed):
        name, names = next(name for name in feed if name not in checked), [tensor.name for tensor in declared]
        hint = suggestion(str(name), names) or f" Its inputs are {abridged(map(repr, names))}."
        raise InputError(f"the model has no input {name!r}.{hint}")
    if len(checked) < len(declared):
        missing = [tensor for tensor in declared if tensor.name not in feed and not isinstance(tensor, Constant)]
        if missing:
            raise InputError(f"missing inputs: {abridged(f'{t.name!r} ({type_text(t)})' for t in missing)}")
    return checked


def check_array(tensor: Tensor, value: Any, role: str = "input") -> Any:
    """`value` as a NumPy or JAX array of the dtype and shape that `tensor` declares."""
    array = as_array(value, tensor.dtype)
    if tensor.dtype is not None and array.dtype != tensor.dtype:
        raise InputError(f"{role} {tensor.name!r}: expected {tensor.dtype}, found {array.dtype}")
    if tensor.shape is not None and not _fits(array.shape, tensor.shape):
        raise InputError(f"{role} {tensor.name!r}: expected the shape {list(tensor.shape)}, found {list(array.shape)}")
    return array


def as_array(value: Any, dtype: np.dtype | None = None) -> Any:
    """A NumPy or JAX array. It is converted to `dtype` only if the caller had no way to state that type."""
    if isinstance(value, jax.Array):
        if dtype == np.int64 and value.dtype == np.int32:  # all that JAX makes by default
            with jax.enable_x64(True):
                return value.astype(dtype)
        return value
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    if not hasattr(value, "dtype") and dtype is not None and np.can_cast(array.dtype, dtype, "same_kind"):
        return array.astype(dtype)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _fits(found: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(found) == len(declared) and all(a == b or not isinstance(b, int) for a, b in zip(found, declared))
