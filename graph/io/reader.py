"""ONNX messages to the IR."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

from ..errors import ModelError
from ..ir import MAX_RANK, Constant, Graph, Model, Node, Tensor, Variable
from ..parameters.torch_signature import module_tensors
from ..weights.handles import ProtoWeight, SparseWeight, Weight
from . import protos
from .messages import check_names, copy_fields_but, metadata_of

Scope = ChainMap[str, Tensor]

_MAX_SIZE = 2**58  # NumPy's limit
_HOLDS_MESSAGES = {
    AttributeProto.TENSORS,
    AttributeProto.GRAPHS,
    AttributeProto.SPARSE_TENSOR,
    AttributeProto.SPARSE_TENSORS,
}


class Reader:
    """Builds IR objects that keep references into the messages, so those must not change afterwards.

    Args:
        weight_of: Makes the handle for a tensor.
        arguments: When reading a function's body, the attributes of the call.
    """

    def __init__(
        self, weight_of: Callable[[onnx.TensorProto], Weight] = ProtoWeight, arguments: Mapping[str, Any] | None = None
    ) -> None:
        self._weight_of = weight_of
        self._arguments = arguments or {}

    def model(self, proto: onnx.ModelProto) -> Model:
        if not proto.HasField("graph"):
            raise ModelError("it holds no graph, so it is not an ONNX model")
        for part in (*proto.functions, *proto.training_info):
            self._embed(part)
        for function in proto.functions:
            check_names(function.domain, function.name, function.overload, *function.input, *function.attribute)
            check_names(*(entry.domain for entry in function.opset_import))
        check_names(*(entry.domain for entry in proto.opset_import))
        header = copy_fields_but(proto, onnx.ModelProto(), "graph", "functions")
        opsets = {protos.domain_of(entry.domain): entry.version for entry in proto.opset_import}
        graph = self.graph(proto.graph, ChainMap())
        for domain in dict.fromkeys(node.domain for node in graph.all_nodes()):
            if domain and domain not in opsets:  # onnxruntime then takes the newest version
                opsets[domain] = onnx.defs.onnx_ml_opset_version() if domain == onnx.defs.ONNX_ML_DOMAIN else 1
        return Model(graph, opsets, list(proto.functions), header)

    def graph(self, proto: onnx.GraphProto, outer: Scope) -> Graph:
        initializers = [self.constant(tensor) for tensor in proto.initializer]
        initializers += [
            Constant(sparse.values.name, SparseWeight(self._embed(sparse))) for sparse in proto.sparse_initializer
        ]
        scope = outer.new_child()
        check_names(proto.name)
        for tensor in initializers:
            if not tensor.name:
                raise ModelError(f"graph {proto.name!r} has an initializer with no name")
            _define(scope, tensor)
        for info in proto.input:
            if not info.name:
                raise ModelError(f"graph {proto.name!r} has an input with no name")
            if not isinstance(scope.maps[0].get(info.name), Constant):
                _define(scope, _variable(info.name, info))
        stripped = [_variable(name, None) for name in _stripped_weights(proto, scope)]
        for variable in stripped:
            _define(scope, variable)
        nodes = self._nodes(proto.node, scope, {info.name: info for info in (*proto.value_info, *proto.output)})
        outputs = [_find(scope, info.name, f"graph {proto.name!r} outputs") for info in proto.output]
        return Graph(
            nodes, [*(scope[info.name] for info in proto.input), *stripped], outputs, initializers, proto.name, proto
        )

    def function(self, proto: onnx.FunctionProto, inputs: Sequence[Tensor | None]) -> Graph:
        """The body as a graph that captures `inputs`."""
        padded = [*inputs, *[None] * len(proto.input)]
        scope: Scope = ChainMap({name: tensor or Variable("") for name, tensor in zip(proto.input, padded)})
        nodes = self._nodes(proto.node, scope, {})
        return Graph(nodes, outputs=[_find(scope, name, f"function {proto.name!r} outputs") for name in proto.output])

    def _nodes(
        self, nodes: Iterable[onnx.NodeProto], scope: Scope, declared: Mapping[str, onnx.ValueInfoProto]
    ) -> list[Node]:
        # All outputs come first, since a file may list its nodes in any order.
        written = [(node, [_variable(name, declared.get(name)) for name in node.output]) for node in nodes]
        for _, outputs in written:
            for tensor in outputs:
                _define(scope, tensor)
        return [self._node(node, outputs, scope) for node, outputs in written]

    def _node(self, proto: onnx.NodeProto, outputs: Sequence[Tensor], scope: Scope) -> Node:
        attrs = {}
        for attribute in proto.attribute:
            check_names(attribute.name)
            if not attribute.ref_attr_name:
                attrs[attribute.name] = self.attribute(attribute, scope)
            elif attribute.ref_attr_name in self._arguments:
                value = self._arguments[attribute.ref_attr_name]
                attrs[attribute.name] = value.copy() if isinstance(value, (Graph, Constant, list)) else value
        op, name, domain = proto.op_type, proto.name, protos.domain_of(proto.domain)
        check_names(op, name, domain)
        user = f"{op} node {name!r} reads"
        inputs = [_find(scope, read, user) if read else Variable("") for read in proto.input]
        return Node(op, name, attrs, inputs, outputs, domain, metadata_of(proto.metadata_props), proto)

    def attribute(self, proto: AttributeProto, scope: Scope) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, scope)
        if proto.type == AttributeProto.TENSOR:
            return self.constant(proto.t)
        return protos.plain_value(self._embed(proto) if proto.type in _HOLDS_MESSAGES else proto)

    def _embed(self, message: Any) -> Any:
        """Reads external data into a message that the IR keeps as it is, and returns the message."""
        if not isinstance(message, onnx.TensorProto):
            for field, value in message.ListFields():
                if field.message_type:
                    for part in [value] if isinstance(value, Message) else value:
                        self._embed(part)
        elif message.data_location == onnx.TensorProto.EXTERNAL:
            message.raw_data = self.constant(message).weight.tobytes()
            message.ClearField("data_location")
            message.ClearField("external_data")
        return message

    def constant(self, proto: onnx.TensorProto) -> Constant:
        if len(proto.dims) > MAX_RANK or math.prod(filter(None, proto.dims)) > _MAX_SIZE:
            raise ModelError(f"tensor {proto.name!r} has the shape {list(proto.dims)!s:.200}, which no array can have")
        if any(size < 0 for size in proto.dims):
            raise ModelError(f"tensor {proto.name!r} has the shape {list(proto.dims)}; sizes cannot be negative")
        check_names(proto.name)
        tensor = Constant(proto.name, self._weight_of(proto), proto)
        tensor.metadata = metadata_of(proto.metadata_props)
        return tensor


def _stripped_weights(graph: onnx.GraphProto, scope: Scope) -> list[str]:
    """With `export_params=False`, PyTorch's dynamo exporter reads weights that it never declares. They are inputs."""
    if not (missing := [name for name in module_tensors(graph) if name not in scope]):
        return []
    read = {name for node in graph.node for name in node.input} - {name for node in graph.node for name in node.output}
    return [name for name in missing if name in read]


def _variable(name: str, info: onnx.ValueInfoProto | None) -> Variable:
    if info is None:
        return Variable(name)
    dtype, shape = protos.tensor_type(info.type)
    check_names(*shape or ())
    return Variable(name, dtype, shape, info)


def _define(scope: Scope, tensor: Tensor) -> None:
    check_names(tensor.name)
    if tensor.name and scope.maps[0].setdefault(tensor.name, tensor) is not tensor:
        raise ModelError(f"the tensor {tensor.name!r} is defined twice")


def _find(scope: Scope, name: str, user: str) -> Tensor:
    try:
        return scope[name]
    except KeyError:
        raise ModelError(f"{user} {name!r}, which no input, initializer or node defines") from None
