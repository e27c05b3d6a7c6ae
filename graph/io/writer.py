"""The IR to ONNX messages. Whatever a pass has not changed is written as it was read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from .. import dtypes
from ..ir import Constant, Graph, Model, Node, Tensor
from ..weights.handles import ProtoWeight, SparseWeight, Weight
from . import protos
from .messages import copy_fields

_DATA_FIELDS = {"raw_data", "external_data", "data_location", "dims", "data_type"} | {
    f"{kind}_data" for kind in ("float", "double", "int32", "int64", "uint64", "string")
}
_FREE_INITIALIZERS_IR = 4


class Writer:
    """Embeds every weight. Subclasses store them elsewhere by overriding `store`."""

    def model(self, model: Model) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(model.header)
        if {protos.domain_of(entry.domain): entry.version for entry in proto.opset_import} != model.opsets:
            del proto.opset_import[:]
            proto.opset_import.extend(helper.make_opsetid(*entry) for entry in model.opsets.items())
        if proto.ir_version < _FREE_INITIALIZERS_IR and not set(model.graph.initializers) <= set(model.graph.inputs):
            proto.ir_version = _FREE_INITIALIZERS_IR
        self.graph(model.graph, proto.graph)
        proto.functions.extend(model.functions)
        return proto

    def graph(self, graph: Graph, proto: onnx.GraphProto) -> None:
        source = graph.proto or onnx.GraphProto()
        copy_fields(source, proto, ("name", "doc_string", "quantization_annotation", "metadata_props"))
        _assign(proto, name=graph.name)
        for tensor in graph.initializers:
            if isinstance(tensor.weight, SparseWeight):
                proto.sparse_initializer.append(tensor.weight.proto)
                proto.sparse_initializer[-1].values.name = tensor.name
            else:
                self.constant(tensor, proto.initializer.add())
        for node in self.nodes(graph):
            self.node(node, proto.node.add())
        for side, tensors in (("input", graph.inputs), ("output", graph.outputs)):
            declared = {info.name: info for info in getattr(source, side)}
            getattr(proto, side).extend(_value_info(tensor, declared.get(tensor.name)) for tensor in tensors)
        if source.value_info:
            defined = {tensor.name: tensor for tensor in graph.defined()}
            gone = {name for node in source.node for name in node.output} | {t.name for t in source.initializer}
            for info in source.value_info:
                if info.name in defined:
                    proto.value_info.append(_value_info(defined[info.name], info))
                elif info.name not in gone:
                    proto.value_info.append(info)

    def nodes(self, graph: Graph) -> list[Node]:
        return graph.nodes

    def node(self, node: Node, proto: onnx.NodeProto) -> None:
        originals: dict[str, AttributeProto] = {}
        if node.proto is not None:
            copy_fields(node.proto, proto, ("name", "domain", "overload", "doc_string", "device_configurations"))
            originals = {attribute.name: attribute for attribute in node.proto.attribute}
        proto.op_type = node.op
        _assign(proto, name=node.name)
        if protos.domain_of(proto.domain) != node.domain:
            proto.domain = node.domain
        proto.input.extend([tensor.name for tensor in node.inputs])
        proto.output.extend([tensor.name for tensor in node.outputs])
        for name, value in node.attrs.items():
            self._attribute(name, value, originals.get(name), proto.attribute.add())
        _add_metadata(proto, node.metadata)

    def constant(self, tensor: Constant, proto: onnx.TensorProto) -> None:
        if tensor.proto is not None:
            copy_fields(tensor.proto, proto, ("name", "doc_string", "segment"))
        _assign(proto, name=tensor.name)
        _add_metadata(proto, tensor.metadata)
        if tensor.proto is not None and tensor.proto.HasField("data_location"):
            proto.data_location = onnx.TensorProto.DEFAULT
        self.store(tensor.weight, proto)

    def store(self, weight: Weight, proto: onnx.TensorProto) -> None:
        """Fills in the type, shape and data of `proto`."""
        if not weight.has_values:
            describe(weight, proto)
            proto.data_location = onnx.TensorProto.EXTERNAL
        elif isinstance(weight, ProtoWeight):
            copy_fields(weight.proto, proto, _DATA_FIELDS)
        elif weight.dtype == object:
            copy_fields(numpy_helper.from_array(weight.load()), proto, _DATA_FIELDS)
        else:
            describe(weight, proto)
            proto.raw_data = weight.tobytes()

    def _attribute(self, name: str, value: Any, original: AttributeProto | None, proto: AttributeProto) -> None:
        if original is not None and original.ref_attr_name:
            original = None
        if isinstance(value, np.ndarray):
            value = Constant("", value)
        if isinstance(value, Graph):
            proto.name, proto.type = name, AttributeProto.GRAPH
            self.graph(value, proto.g)
        elif isinstance(value, Constant):
            proto.name, proto.type = name, AttributeProto.TENSOR
            self.constant(value, proto.t)
        elif original is not None and protos.plain_value(original) == value:
            proto.CopyFrom(original)
        else:
            is_empty = isinstance(value, (list, tuple)) and not value
            proto.CopyFrom(helper.make_attribute(name, value, attr_type=AttributeProto.INTS if is_empty else None))
        if original is not None:
            copy_fields(original, proto, ("doc_string",))


def describe(weight: Weight, proto: onnx.TensorProto) -> None:
    proto.data_type = dtypes.to_onnx(weight.dtype)
    proto.dims.extend(weight.shape)


def _value_info(tensor: Tensor, declared: onnx.ValueInfoProto | None) -> onnx.ValueInfoProto:
    own = None if isinstance(tensor, Constant) else tensor.proto
    info = onnx.ValueInfoProto()
    if source := declared or own:
        info.CopyFrom(source)
    info.name = tensor.name
    if tensor.dtype is None:
        return info
    current = (tensor.dtype, None if tensor.shape is None else tuple(tensor.shape))
    stated = protos.tensor_type((own or info).type)
    # An input may declare a looser shape than its initializer has.
    if source is None or stated[0] != current[0] or (stated != current and not isinstance(tensor, Constant)):
        info.type.CopyFrom(protos.type_proto(*current))
    return info


def _assign(proto: Any, **fields: str) -> None:
    """Sets only what differs, since protobuf tells an empty field from an absent one."""
    for name, value in fields.items():
        if getattr(proto, name) != value:
            setattr(proto, name, value)


def _add_metadata(proto: Any, metadata: Mapping[str, str]) -> None:
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
