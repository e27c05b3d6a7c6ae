"""Brings the quantized layers of a static graph into the forms that `PackProducts` takes."""

import math

import numpy as np

from ...graph import Builder, Model, Node, Tensor, rewrite
from ...graph.traits import is_static, sizes, typed
from .channels_last import move_channels_last
from .matrices import is_bytes

_SUMS = {"QLinearConv": "ConvInteger", "QLinearMatMul": "MatMulInteger"}
INTEGER_KINDS = ("ConvInteger", *_SUMS)


def expose_integer_layers(model: Model) -> None:
    """Each becomes an integer product and elementwise ops, and a convolution has its channels last."""
    kinds = {node.kind for node in model.graph.nodes}
    if not kinds.isdisjoint(_SUMS):
        rewrite(model, _split)
    if not kinds.isdisjoint(("ConvInteger", "QLinearConv")):
        move_channels_last(model, integers=True)


def _split(b: Builder, node: Node) -> Tensor | None:
    if node.kind not in _SUMS or not is_static(node):
        return None
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = (tensor for tensor in node.inputs if tensor.name)
    dims, is_plain = sizes(node.outputs[0]), {x_scale.dtype, w_scale.dtype, y_scale.dtype} == {np.dtype(np.float32)}
    has_one_scale = all(math.prod(sizes(table)) == 1 for table in (x_scale, x_zero, y_scale, y_zero))
    is_layer = len(sizes(w)) == (len(dims) if node.kind == "QLinearConv" else 2) and len(sizes(w_scale)) < 2
    if not (is_plain and has_one_scale and is_layer and dims and all(map(is_bytes, (x, w, y_zero)))):
        return None

    def by_column(table: Tensor, count: int) -> Tensor:
        shape = [count, *[1] * (len(dims) - 2 if node.kind == "QLinearConv" else 0)]
        return typed(b.Reshape(table, shape), shape)

    (sums,) = b.node(_SUMS[node.kind], [x, w, x_zero, w_zero], **node.attrs)
    sums.dtype, sums.dims = np.dtype(np.int32), dims
    for term in bias:
        sums = typed(b.Add(sums, by_column(term, dims[1])), dims)
    ratio = b.Div(b.Mul(b.Reshape(x_scale, [1]), w_scale), b.Reshape(y_scale, [1]))
    steps = b.Mul(typed(b.cast(sums, np.float32), dims), by_column(ratio, math.prod(sizes(w_scale))))
    return b.QuantizeLinear(typed(steps, dims), typed(b.like(1, steps), ()), y_zero)
