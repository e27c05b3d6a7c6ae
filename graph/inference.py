"""Works out dtypes and shapes with ONNX's shape inference, without showing it any large weight."""

import copy
from collections.abc import Iterator

import onnx

from . import dtypes
from .errors import ModelError
from .inference_forms import restated
from .io import protos
from .io.writer import Writer, describe
from .ir import Constant, Graph, Model, Node
from .weights.handles import Weight
from .weights.layout import SIZED_BY_FLOATS

# Longer than any operand that gives a shape, so inference never asks for the values that are held back.
_MAX_SHOWN_SIZE = 256


def infer_types(model: Model) -> None:
    """Sets `dtype` and `dims` on every tensor where they can be proved.

    Declared sizes are trusted only on the main graph's inputs, where a session checks them. Elsewhere they go stale
    when a user makes an axis dynamic. Axis names are not trusted either: exporters give unequal axes one name. A
    declared rank or dtype counts only for a tensor whose own cannot be worked out.
    """
    proto = _Skeleton(model).model(model)
    overridable = {tensor.name for tensor in model.graph.inputs}
    kept = [tensor for tensor in proto.graph.initializer if tensor.name not in overridable]
    if len(kept) < len(proto.graph.initializer):
        proto.graph.CopyFrom(_with_initializers(proto.graph, kept))
    for position, info in enumerate(proto.graph.input):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                dim.dim_param = f"input{position}:{axis}"
    declared = _withhold_declared_types(proto.graph)
    inferred = _infer(proto)
    found = [_types(graph) for graph in _walk(inferred)]
    gaps = [(at, info, stated) for at, info, stated in declared if _says_more(stated, found[at][info.name])]
    # An output that nothing reads waits: its type may follow from those that are filled in now.
    results = {tensor.name for tensor in model.graph.outputs if not tensor.outputs}
    if inner := [(info, stated) for at, info, stated in gaps if at or info.name not in results]:
        for info, stated in inner:
            info.type.CopyFrom(stated)
        found[0] = _types(inferred := _infer(proto))
    for at, info, stated in gaps:
        if not at and _says_more(stated, found[0][info.name]):
            found[0][info.name].CopyFrom(stated)
    for graph, graph_proto in zip(model.graph.walk(), _walk(inferred)):
        _record(graph, graph_proto)


def _infer(proto: onnx.ModelProto) -> onnx.GraphProto:
    try:
        return onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's types are inconsistent: {error}") from None


def complete_dims(model: Model) -> None:
    """For a static graph that a pass has added to: infers the new tensors' dims, and keeps those that were traced."""
    traced = {tensor: tensor.dims for tensor in model.graph.defined() if not isinstance(tensor, Constant)}
    if None in traced.values():
        infer_types(model)
        for tensor, dims in traced.items():
            tensor.dims = tensor.dims if dims is None else dims


class _Skeleton(Writer):
    """Reads no weight that cannot decide a shape, so variants that differ only in those share the result."""

    def __init__(self, model: Model) -> None:
        floats = [tensor for tensor in model.initializers.values() if dtypes.is_float(tensor.dtype)]
        functions = {function.name for function in model.functions}
        readers = [node for node in model.graph.all_nodes() if node.kind in SIZED_BY_FLOATS or node.op in functions]
        shown = {tensor for node in readers for tensor in node.inputs}
        self._hidden = {tensor.weight for tensor in floats} - {tensor.weight for tensor in floats if tensor in shown}

    def nodes(self, graph: Graph) -> list[Node]:
        return [shown for node in graph.nodes for shown in restated(node)]

    def store(self, weight: Weight, proto: onnx.TensorProto) -> None:
        if weight.size <= _MAX_SHOWN_SIZE and weight not in self._hidden:
            return super().store(weight, proto)
        describe(weight, proto)
        proto.data_location = onnx.TensorProto.EXTERNAL


def _with_initializers(graph: onnx.GraphProto, initializers: list[onnx.TensorProto]) -> onnx.GraphProto:
    result = onnx.GraphProto()
    result.CopyFrom(graph)
    del result.initializer[:]
    result.initializer.extend(initializers)
    return result


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _walk(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in _subgraphs(node) if node.attribute else ():
            yield from _walk(subgraph)


def _withhold_declared_types(main: onnx.GraphProto) -> list[tuple[int, onnx.ValueInfoProto, onnx.TypeProto]]:
    """Clears the types of what nodes write. Returns each, without its sizes, after its graph's number and its place."""
    declared = []
    for at, graph in enumerate(_walk(main)):
        given = {tensor.name for tensor in graph.initializer} | {info.name for info in graph.input}
        outputs = {info.name for info in graph.output}
        for position in reversed(range(len(graph.value_info))):
            if (name := graph.value_info[position].name) in given or name in outputs:
                del graph.value_info[position]
        for info in (*graph.value_info, *graph.output, *(graph.input if at else ())):
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
        written = {name for node in graph.node for name in node.output}
        for info in (*graph.value_info, *graph.output):
            if info.name in written:
                declared.append((at, info, copy.copy(info.type)))
                info.ClearField("type")
    return declared


def _says_more(stated: onnx.TypeProto, found: onnx.TypeProto) -> bool:
    if found.WhichOneof("value") is None:
        return stated.WhichOneof("value") is not None
    return stated.tensor_type.HasField("shape") and not found.tensor_type.HasField("shape")


def _types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    return {info.name: info.type for info in (*graph.output, *graph.value_info, *graph.input)}


def _record(graph: Graph, proto: onnx.GraphProto) -> None:
    types = _types(proto)
    for tensor in graph.defined():
        if not isinstance(tensor, Constant):
            dtype, dims = protos.tensor_type(types.get(tensor.name, onnx.TypeProto()))
            tensor.dims = dims
            if dtype is not None:
                tensor.dtype = dtype
