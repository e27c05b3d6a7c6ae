"""Applies the rewrites to a model, or to one node."""

from collections.abc import Mapping, Sequence

import onnx

from ...builder import Builder
from ...edit import constant_of, relink, rewrite
from ...inference import infer_types
from ...inference_forms import restated
from ...io import protos
from ...io.writer import Writer
from ...ir import Graph, Model, Node, Tensor
from ...order import needed_for
from ...schemas import signature
from .registry import KEPT, LATE, REWRITES, UnknownType, expand

_MAX_SHOWN_SIZE = 64


def rewrite_fused_ops(model: Model, late: bool = False) -> None:
    """Replaces each op that has a rewrite. One whose operands' ranks cannot be proved stays, and is expanded later."""
    domains = {node.domain for node in model.graph.all_nodes() if _is_due(node, late)}
    if not domains:
        return

    def replace(b: Builder, node: Node) -> list[Tensor | None] | None:
        if not _is_due(node, late):
            _infer_outputs(node, model.opsets)
            return None
        try:
            results = expand(b, node, node.operands)
        except UnknownType:
            b.nodes.clear()
            return None
        b.nodes[:] = needed_for(b.nodes, [new for old, new in zip(node.outputs, results) if old.name and new])
        return results

    relink(model)
    infer_types(model)
    rewrite(model, replace, revisit=True)
    for domain in domains - {"", *(node.domain for node in model.graph.all_nodes())}:
        model.opsets.pop(domain, None)


def rewritten_body(node: Node, opsets: Mapping[str, int], inputs: Sequence[Tensor | None]) -> Graph | None:
    """The rewrite of `node` as a graph that captures `inputs`, or None if too little is known of their types."""
    b = Builder(Model(Graph(inputs=[tensor for tensor in inputs if tensor]), dict(opsets)))
    b.inlines_kernels = True
    try:
        results = expand(b, node, inputs)
    except UnknownType:
        return None
    outputs = [b.Identity(result or results[0]) for result in results]  # a missing one has no name
    return Graph(needed_for(b.nodes, outputs), outputs=outputs)


def _is_due(node: Node, late: bool) -> bool:
    return node.kind in REWRITES and node.kind not in KEPT and (late or node.kind not in LATE)


def _infer_outputs(node: Node, opsets: Mapping[str, int]) -> None:
    """Carries types past one node. ONNX's inference stops at every fused op, and rerunning it would be quadratic."""
    definition = signature(node.op, node.domain, opsets.get(node.domain, 1))
    inputs = [tensor for tensor in node.inputs if tensor.name]
    is_settled = all(tensor.dtype is not None and tensor.dims is not None for tensor in node.outputs)
    if definition is None or node.graphs or is_settled or any(tensor.dtype is None for tensor in inputs):
        return
    proto, shown = onnx.NodeProto(), restated(node)
    has_sizes = [each.op for each in shown] == [node.op]
    Writer().node(shown[0] if has_sizes else node, proto)
    types = {tensor.name: protos.type_proto(tensor.dtype, tensor.dims) for tensor in inputs}
    values = {
        tensor.name: onnx.numpy_helper.from_array(constant.values)
        for tensor in inputs
        if (constant := constant_of(tensor)) and constant.dtype == "int64" and constant.weight.size <= _MAX_SHOWN_SIZE
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            definition.schema, proto, {"": onnx.TypeProto(), **types}, values
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return  # the lowering reports it, with the shapes of a real call
    for tensor in node.outputs:
        dtype, dims = protos.tensor_type(inferred.get(tensor.name, onnx.TypeProto()))
        dims = dims if has_sizes else dims and (None,) * len(dims)
        tensor.dtype = tensor.dtype if dtype is None else dtype
        tensor.dims = tensor.dims if dims is None else dims
