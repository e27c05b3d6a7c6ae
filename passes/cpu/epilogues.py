"""Moves the elementwise ops that follow a packed product into its kernel."""

import heapq
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx

from ...graph import Builder, Model, Node, Tensor, dtypes, prune, rewrite
from ...graph.epilogue import KINDS, QUANTIZING, Step, as_text
from ...graph.normalize.rewrites.registry import KEPT
from ...graph.traits import RESHAPES, is_static, literal, sizes, typed
from ...graph.weights.panels import Method
from .matrices import is_bytes

PRODUCT = "suture.PackedProduct"
_MAX_STEPS = 16
_ROUNDING = (Method.HALVES, Method.HALF_TILES)
_VIEWS = RESHAPES | {"Identity"}


def absorb_epilogues(model: Model) -> None:
    rewrite(model, _spell_out_norm)
    graph = model.graph
    order, outputs = {node: position for position, node in enumerate(graph.nodes)}, set(graph.outputs)
    products = [node for node in graph.nodes if node.kind == PRODUCT]
    fused: dict[Node, tuple[Node, list[Node]]] = {}
    for product in reversed(products):  # of two that are added, the later one takes the sum
        if followers := _followers(product, order, outputs):
            followers = [*_dequantizers(product, followers, order, outputs), *followers]
            fused[followers[-1]] = product, followers
            for node in followers:
                del order[node]
    rewrite(model, lambda b, node: _fuse(b, *fused[node]) if node in fused else None)
    prune(model)
    for node in graph.nodes:
        y = node.outputs[0]
        if node.kind == PRODUCT and y.dtype == np.float32 and y not in graph.outputs and _is_only_rounded(y):
            node.attrs["to"], y.dtype = onnx.TensorProto.BFLOAT16, dtypes.from_onnx(onnx.TensorProto.BFLOAT16)


def _spell_out_norm(b: Builder, node: Node) -> Tensor | None:
    """A batch normalization of rows by stored statistics, as elementwise ops."""
    if node.kind != "BatchNormalization" or node.attrs.get("training_mode") or not is_static(node):
        return None
    (x, scale, bias, mean, variance), dims = node.inputs, sizes(node.inputs[0])
    if len(dims) != 2 or any(tensor.dtype != np.float32 for tensor in node.inputs):
        return None
    factor = typed(b.Div(scale, b.Sqrt(b.Add(variance, node.attrs.get("epsilon", 1e-5)))), dims[1:])
    return b.Add(typed(b.Mul(typed(b.Sub(x, mean), dims), factor), dims), bias)


def _followers(product: Node, order: Mapping[Node, int], outputs: Collection[Tensor]) -> list[Node]:
    """The longest run of free nodes, in order, of which only the last one's result is needed elsewhere."""
    y, taken, best = product.outputs[0], list[Node](), 0
    inner, waiting = {y}, list[tuple[int, int, Node]]()
    while y not in outputs and len(taken) < _MAX_STEPS and all(reader in order for reader in y.outputs):
        for reader in set(y.outputs) - {entry[2] for entry in waiting}:
            heapq.heappush(waiting, (order[reader], id(reader), reader))
        if not waiting or not _fits(node := heapq.heappop(waiting)[2], inner, sizes(product.outputs[0])):
            break
        taken.append(node)
        inner.add(y := node.outputs[0])
        if not waiting and node.kind not in _VIEWS:
            best = len(taken)
    return taken[:best]


def _fits(node: Node, inner: Collection[Tensor], dims: Sequence[int]) -> bool:
    y = node.outputs[0]
    if node.kind in KEPT or not is_static(node) or not _lines_up(y, dims) or _size(y) != math.prod(dims):
        return False
    if node.kind in _VIEWS:
        return node.inputs[0] in inner
    return _has_form(node) and all(t in inner or _lines_up(t, dims) for t in node.inputs if t.name)


def _has_form(node: Node) -> bool:
    """Whether a kernel has this op, for its types."""
    if node.kind not in KINDS:
        return False
    operands, y = [tensor for tensor in node.inputs if tensor.name], node.outputs[0]
    if node.kind in QUANTIZING:
        floats, codes = (operands[0], y) if node.kind == "QuantizeLinear" else (y, operands[0])
        is_plain = _size(operands[1]) == 1 and not node.attrs.get("precision")
        return is_plain and is_bytes(codes) and floats.dtype == operands[1].dtype == np.float32
    if node.kind == "Cast":
        return y.dtype == np.float32
    types = {tensor.dtype.name for tensor in (y, *operands)}
    return types == {"float32"} or (types == {"int32"} and node.kind == "Add")


def _dequantizers(
    product: Node, followers: Sequence[Node], free: Collection[Node], outputs: Collection[Tensor]
) -> list[Node]:
    """Those that make a whole operand for `followers` alone. The kernel can read their bytes."""
    makers = dict.fromkeys(t.producer for node in followers for t in node.inputs if t.name and t not in outputs)
    return [
        node
        for node in makers
        if node in free
        and node not in followers
        and node.kind == "DequantizeLinear"
        and set(node.outputs[0].outputs) <= set(followers)
        and _fits(node, (), sizes(product.outputs[0]))
    ]


def _lines_up(tensor: Tensor, dims: Sequence[int]) -> bool:
    """Whether it has one value, or one for each column or each element of a product."""
    has_columns = sizes(tensor)[-1:] == tuple(dims[-1:]) and _size(tensor) in (dims[-1], math.prod(dims))
    return has_columns or _size(tensor) == 1


def _size(tensor: Tensor) -> int:
    return math.prod(sizes(tensor))


def _fuse(b: Builder, product: Node, followers: Sequence[Node]) -> Tensor:
    """Their inputs have been replaced by now, but for the results of these nodes themselves."""
    dims, inner = sizes(product.outputs[0]), {node.outputs[0] for node in (product, *followers)}
    computing = [node for node in followers if node.kind not in _VIEWS]
    operands = list(dict.fromkeys(t for node in computing for t in node.inputs if t.name and t not in inner))
    positions = {tensor: position for position, tensor in enumerate([product.outputs[0], *operands])}
    steps: list[Step] = []
    for node in followers:
        if node.kind in _VIEWS:
            positions[node.outputs[0]] = positions[node.inputs[0]]
        else:
            steps.append(_step(node, positions))
            positions[node.outputs[0]] = len(operands) + len(steps)
    last = followers[-1].outputs[0]
    attrs = product.attrs | {"epilogue": as_text(steps), "terms": len(operands), "to": dtypes.to_onnx(last.dtype)}
    b.scope = product.name.removesuffix(product.op)
    (y,) = b.node(product.op, [*product.inputs, *operands], 1, product.domain, **attrs)
    y.dtype, y.dims = last.dtype, dims
    return y if sizes(last) == dims else b.Reshape(y, list(sizes(last)))


def _step(node: Node, positions: Mapping[Tensor, int]) -> Step:
    places = [positions.get(tensor) for tensor in node.inputs]
    if node.kind != "QuantizeLinear":
        return Step(node.kind, tuple(places), () if node.kind in QUANTIZING else tuple(sorted(node.attrs.items())))
    places[1] = None if literal(node.inputs[1]) == 1 else places[1]
    return Step(node.kind, tuple(places), (("is_signed", node.outputs[0].dtype == np.int8),))


def _is_only_rounded(tensor: Tensor) -> bool:
    """Whether each reader rounds it to bfloat16, so that storing it so changes nothing."""
    return bool(tensor.outputs) and all(
        reader.kind == PRODUCT and reader.attrs["method"] in _ROUNDING and tensor not in reader.inputs[1:]
        for reader in tensor.outputs
    )
