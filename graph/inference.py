"""Works out dtypes and shapes with ONNX's shape inference, without showing it any large weight."""

import onnx

from . import dtypes
from .errors import ModelError
from .inference_forms import RESTATED
from .io import protos
from .io.writer import Writer, describe
from .ir import Constant, Graph, Model, Node, Shape, Variable
from .weights.handles import Weight
from .weights.layout import SIZED_BY_FLOATS

# Longer than any operand that gives a shape, so inference never asks for the values that are held back.
_MAX_SHOWN_SIZE = 256


def infer_types(model: Model) -> None:
    """Sets `dtype` and `dims` on every tensor where they can be proved.

    Declared sizes are trusted only on the main graph's inputs, where a session checks them. Elsewhere they go stale
    when a user makes an axis dynamic. Axis names are not trusted either: exporters give unequal axes one name.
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
    _forget_sizes(proto.graph, is_main=True)
    try:
        inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's types are inconsistent: {error}") from None
    _record(model.graph, inferred.graph)


class _Skeleton(Writer):
    """Reads no weight that cannot decide a shape, so variants that differ only in those share the result."""

    def __init__(self, model: Model) -> None:
        floats = [tensor for tensor in model.initializers.values() if dtypes.is_float(tensor.dtype)]
        functions = {function.name for function in model.functions}
        readers = [node for node in model.graph.all_nodes() if node.kind in SIZED_BY_FLOATS or node.op in functions]
        shown = {tensor for node in readers for tensor in node.inputs}
        self._hidden = {tensor.weight for tensor in floats} - {tensor.weight for tensor in floats if tensor in shown}

    def node(self, node: Node, proto: onnx.NodeProto) -> None:
        if restate := RESTATED.get(node.kind):
            inputs, outputs = ([Variable(tensor.name) for tensor in side] for side in (node.inputs, node.outputs))
            node = Node(node.op, node.name, restate(**node.attrs), inputs, outputs)
        super().node(node, proto)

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


def _forget_sizes(graph: onnx.GraphProto, is_main: bool = False) -> None:
    given = {tensor.name for tensor in graph.initializer} | {info.name for info in graph.input}
    for position in reversed(range(len(graph.value_info))):
        if graph.value_info[position].name in given:
            del graph.value_info[position]
    for info in (*graph.value_info, *graph.output, *(() if is_main else graph.input)):
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    for node in graph.node:
        for subgraph in _subgraphs(node):
            _forget_sizes(subgraph)


def _record(graph: Graph, proto: onnx.GraphProto) -> None:
    types = {info.name: info.type for info in (*proto.output, *proto.value_info, *proto.input)}
    for tensor in graph.defined():
        if not isinstance(tensor, Constant):
            dtype, dims = protos.tensor_type(types.get(tensor.name, onnx.TypeProto()))
            tensor.dims = dims
            if dtype is not None:
                tensor.dtype = dtype
    for node, node_proto in zip(graph.nodes, proto.node):
        for subgraph, subgraph_proto in zip(node.graphs, _subgraphs(node_proto)):
            _record(subgraph, subgraph_proto)


def same_dims(first: Shape | None, second: Shape | None) -> bool:
    """Whether two results of `infer_types` prove equal shapes."""
    return first is not None and first == second and None not in first
