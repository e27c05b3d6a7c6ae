"""Recognizes models that have the same graph, and gives them one template."""

import functools
import hashlib
import threading
import weakref
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from ..io import wire
from ..io.loading import ModelSource, open_model, read_model
from ..io.locating import Locator
from ..io.messages import copy_fields_but
from ..io.reader import Reader
from ..ir import Constant, Graph, Model, Tensor
from .handles import ProtoWeight, Weight
from .templates import Template, is_large, weights_of

Variant = tuple[Template, list[Weight]]

# What a serialized tensor has when its bytes are elsewhere.
_REFERENCES = [onnx.StringStringEntryProto(key=key).SerializeToString() for key in ("location", wire.OWN_OFFSET)]

_lock = threading.Lock()
_templates: weakref.WeakValueDictionary[bytes, Template] = weakref.WeakValueDictionary()


def as_variant(source: ModelSource) -> Variant:
    """The one template for all models with this graph, and this model's weights."""
    if not isinstance(source, Model):
        return open_model(source, _read_variant)
    key = _key(_header(source.header), source.opsets, _describe(source.functions), _describe(source.graph))
    with _lock:
        return _templates.get(key) or _templates.setdefault(key, Template(source)), weights_of(source)


def _read_variant(proto: onnx.ModelProto, locator: Locator) -> Variant:
    """Builds no graph if the file spells its graph exactly as an earlier one did."""
    parts = [copy_fields_but(proto.graph, onnx.GraphProto(), "initializer"), *proto.functions, *proto.opset_import]
    spelling = [part.SerializeToString() for part in parts]
    tensors = [(t.name, t.data_type, tuple(t.dims), _describe(list(t.metadata_props))) for t in proto.graph.initializer]
    key = _key(_header(proto), [hashlib.sha256(part).digest() for part in spelling], tensors)
    if template := _templates.get(key):
        reader = Reader(locator.weight_of)
        return template, [reader.constant(tensor).weight for tensor in proto.graph.initializer]
    template, weights = as_variant(read_model(proto, locator))
    if len(weights) == len(tensors) and not any(reference in part for part in spelling for reference in _REFERENCES):
        with _lock:
            _templates[key] = template
    return template, weights


def _key(*description: Any) -> bytes:
    return hashlib.sha256(ascii(description).encode()).digest()


def _describe(value: Any) -> Any:
    """`value` as plain data whose text tells it from any other."""
    if isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_describe(item) for item in value]
    if isinstance(value, Graph):
        return _describe_graph(value)
    if isinstance(value, np.ndarray):
        value = Constant("", value)
    if isinstance(value, Constant):
        if isinstance(value.weight, ProtoWeight):
            return value.weight.proto.SerializeToString(deterministic=True)
        return value.dtype.name, value.weight.shape, value.weight.digest()
    return value.SerializeToString(deterministic=True) if isinstance(value, Message) else value


def _describe_graph(graph: Graph) -> Any:
    def attribute(op: str, name: str, value: Any) -> Any:
        is_slot = (op, name) == ("Constant", "value") and isinstance(value, Constant) and is_large(value)
        return _describe_tensor(value) if is_slot else _describe(value)

    nodes = [
        (
            (node.op, node.domain, node.name, node.proto and node.proto.overload, node.metadata),
            [tensor.name for tensor in node.inputs],
            [_describe_tensor(tensor) for tensor in node.outputs],
            [(name, attribute(node.op, name, value)) for name, value in node.attrs.items()],
        )
        for node in graph.nodes
    ]
    tensors = [[_describe_tensor(t) for t in group] for group in (graph.inputs, graph.initializers, graph.outputs)]
    declared = graph.proto and [info.SerializeToString() for info in graph.proto.value_info if info.metadata_props]
    return nodes, tensors, declared, graph.proto and _describe(list(graph.proto.metadata_props))


def _describe_tensor(tensor: Tensor) -> Any:
    if isinstance(tensor, Constant):
        return tensor.name, _dtype_name(tensor.dtype), tensor.weight.shape, tensor.metadata
    return tensor.name, _dtype_name(tensor.dtype), tensor.shape, tensor.proto and tensor.proto.SerializeToString()


_dtype_name = functools.cache(str)  # NumPy works the name out anew each time


def _header(header: onnx.ModelProto) -> Any:
    """Of the metadata only Suture's own counts. The rest tells variants apart, and no pass reads it."""
    notes = [(entry.key, entry.value) for entry in header.metadata_props if str(entry.key).startswith("suture.")]
    return header.ir_version, notes
