"""Weights that the caller supplies by name."""

import os
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..graph import Constant, Model, Tensor, hub
from ..graph.aliases import replace_everywhere, unshare
from ..graph.errors import InputError, suggestion
from ..graph.listing import type_text
from ..graph.memory import aligned_copy
from ..graph.safetensors import read_safetensors
from ..graph.weights import BUFFER, ROLE, ArrayWeight, ForwardedWeight, Weight
from .inputs import check_array

# Arrays by name, such as a state dict; the path of a safetensors file; or a torch.nn.Module.
Supplied = Mapping[str, Any] | str | os.PathLike[str] | Any

# How PyTorch's dynamo exporter says what an input was.
_TORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


class Borrowed(ForwardedWeight):
    """The caller's values, which may change once the call returns. Whoever keeps them takes `load_aligned`."""

    def load_aligned(self) -> np.ndarray:
        return aligned_copy(self.load()) if isinstance(self.source, ArrayWeight) else self.source.load_aligned()


def with_initializers(model: Model, supplied: Supplied | None) -> Model:
    """A copy of `model` that holds copies of the supplied weights. An input that is supplied becomes an initializer."""
    model = model.copy()
    for tensor in supply(model, named_values(supplied)):
        tensor.weight = ArrayWeight(tensor.weight.load_aligned())
    return model


def supply(model: Model, values: Mapping[str, Any]) -> list[Constant]:
    """Gives `model` the `values` as `Borrowed` weights, and returns the initializers that hold them."""
    unshare(model, lambda node: node.inputs[0].name in values or node.outputs[0].name in values)
    initializers = [tensor for graph in model.graph.walk() for tensor in graph.initializers]
    inputs = [tensor for tensor in model.required_inputs if _may_be_weight(tensor)]
    check_names(values, {tensor.name for tensor in (*initializers, *inputs)}, model.required_inputs)
    changed = [tensor for tensor in initializers if tensor.name in values]
    for tensor in changed:
        tensor.weight = borrow(tensor, values[tensor.name])
    promoted = {
        tensor: Constant(tensor.name, borrow(tensor, values[tensor.name])) for tensor in inputs if tensor.name in values
    }
    if promoted:
        if len(promoted) == len(model.required_inputs):
            raise InputError(f"initializers names every input of the model, {inputs[0].name!r} too; feed the data")
        tells_parameters = any(map(_is_torch_parameter, values.values()))
        for tensor, constant in promoted.items():
            if _is_buffer(tensor, values[tensor.name], tells_parameters):
                constant.metadata[ROLE] = BUFFER
        model.graph.inputs = [tensor for tensor in model.graph.inputs if tensor not in promoted]
        model.graph.initializers += promoted.values()
        replace_everywhere(model, promoted)
    return [*changed, *promoted.values()]


def named_values(supplied: Supplied | None) -> Mapping[str, Any]:
    """The arrays or handles by name."""
    if supplied is None or isinstance(supplied, Mapping):
        return supplied or {}
    if isinstance(supplied, (str, os.PathLike)):
        address = os.fspath(supplied)
        return read_safetensors(hub.HubFile(address).path if address.startswith(hub.SCHEME) else Path(address))
    if hasattr(supplied, "named_parameters"):
        buffers = dict(supplied.named_buffers(remove_duplicate=False))
        return _Module(buffers | dict(supplied.named_parameters(remove_duplicate=False)))
    raise InputError(
        f"initializers: expected arrays by name, a safetensors file or a torch module; found {type(supplied).__name__}"
    )


class _Module(dict):
    """All the tensors of a module. The caller did not choose the names, so those that the export left out may stay."""


def check_names(values: Mapping[str, Any], known: Collection[str], inputs: Collection[Tensor] = ()) -> None:
    """Refuses a name that is not `known`, but for what a state dict always has beyond its export."""
    unknown = [name for name in values if name not in known]
    if not unknown or (isinstance(values, _Module) and len(unknown) < len(values)):
        return
    used = {_torch_memory(value) for name, value in values.items() if name in known} - {None}
    for name in unknown:
        if str(name).rpartition(".")[2] == "num_batches_tracked" or _torch_memory(values[name]) in used:
            continue
        if any(tensor.name == name for tensor in inputs):
            raise InputError(f"{name!r} is an input of the model, not an initializer; feed it with each call")
        raise InputError(f"the model has no initializer {name!r}.{suggestion(str(name), known)}")


def borrow(tensor: Tensor, value: Any) -> Borrowed:
    """`value`, checked against `tensor`."""
    if not isinstance(value, Weight):
        return Borrowed(ArrayWeight(np.asarray(check_array(tensor, value, "initializer"))))
    if value.dtype != tensor.dtype or (tensor.shape is not None and value.shape != tuple(tensor.shape)):
        found = f"{value.dtype}{list(value.shape)}"
        raise InputError(f"initializer {tensor.name!r}: expected {type_text(tensor)}, found {found}")
    return Borrowed(value)


def _may_be_weight(tensor: Tensor) -> bool:
    return tensor.dtype is not None and all(isinstance(size, int) for size in tensor.shape or ())


def _is_buffer(tensor: Tensor, value: Any, tells_parameters: bool) -> bool:
    notes = {entry.key: entry.value for entry in tensor.proto.metadata_props} if tensor.proto else {}
    if _TORCH_KIND in notes:
        return notes[_TORCH_KIND] in ("BUFFER", "CONSTANT_TENSOR")
    return tells_parameters and _torch_memory(value) is not None and not _is_torch_parameter(value)


def _is_torch_parameter(value: Any) -> bool:
    return any(kind.__module__ == "torch.nn.parameter" and kind.__name__ == "Parameter" for kind in type(value).__mro__)


def _torch_memory(value: Any) -> Hashable:
    """Equal for the names of one tied tensor."""
    return (value.data_ptr(), tuple(value.shape), value.stride()) if hasattr(value, "data_ptr") else None
