"""Ops that compute: element by element, or along axes whose padding they must not see."""

from typing import Any

import numpy as np

from ....graph import Node, dtypes
from ....graph.traits import BATCHED, ELEMENTWISE, REDUCTIONS
from ...ops.reductions import highest, lowest
from .alignment import broadcast, gapless, matched, require_whole
from .padder import Padded, Padder, pads
from .sizes import Axis, Unhandled

_ALSO_ELEMENTWISE = ("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Mod", "Shrink")
# Where the value or the derivative can be infinite or NaN: the operand at fault, and a value at which it is not.
_SINGULAR = {"Acosh": (0, 2), "Div": (1, 1), "Mod": (1, 1), "Pow": (0, 1)} | dict.fromkeys(
    ("Acos", "Asin", "Atanh", "Cosh", "Exp", "Log", "Reciprocal", "Sinh", "Sqrt"), (0, 0.5)
)
_UNUSED_LABEL = np.iinfo(np.int32).min


def _tamed(p: Padder, x: Padded) -> Padded:
    return p.filled(x, 1) if p.differentiated and dtypes.is_float(x.tensor.dtype) else x


@pads(*ELEMENTWISE, *_ALSO_ELEMENTWISE)
def elementwise(p: Padder, node: Node, *inputs: Padded | None) -> list[Padded]:
    operands = [x for x in inputs if x is not None]
    axes = broadcast(p, operands)
    if node.kind in _SINGULAR and (p.differentiated or not dtypes.is_float(operands[0].tensor.dtype)):
        position, value = _SINGULAR[node.kind]
        operands[position] = p.filled(operands[position], value)
    conformed = iter(operands)
    return [Padded(y, axes) for y in p.again(node, *(x and next(conformed) for x in inputs))]


@pads("CastLike")
def cast_like(p: Padder, node: Node, x: Padded, other: Padded) -> Padded:
    return Padded(p.again(node, x, other)[0], x.axes)


@pads("QuantizeLinear", "DequantizeLinear")
def quantize(p: Padder, node: Node, x: Padded, *tables: Padded | None) -> Padded:
    require_whole(*tables)
    if any(table and Axis.merging(table.axes).capacity > 1 for table in tables):
        require_whole(*x.axes if node.attrs.get("block_size") else [x.axes[node.attrs.get("axis", 1)]])
    return Padded(p.again(node, x, *tables)[0], x.axes)


@pads("DynamicQuantizeLinear")
def dynamic_quantize(p: Padder, node: Node, x: Padded) -> list[Padded]:
    y, scale, zero = p.again(node, p.filled(x, 0))  # the range takes in zero anyway
    return [Padded(y, x.axes), Padded(scale, ()), Padded(zero, ())]


def _contracted(p: Padder, left: Padded, at: int, right: Padded, with_: int) -> list[Padded]:
    # Both sides are masked, since zero times NaN is NaN.
    pair = [left, right]
    matched(p, pair, [(0, at), (1, with_)])
    return [p.filled(pair[0], 0, [at]), p.filled(pair[1], 0, [with_])]


@pads("MatMul", "MatMulInteger")
def matmul(p: Padder, node: Node, left: Padded, right: Padded, *zeros: Padded | None) -> Padded:
    if zeros:
        require_whole(left.axes[-1], right, *zeros)
        if zeros[0] and Axis.merging(zeros[0].axes).capacity > 1:
            raise Unhandled("each row has a zero point")
    pair = _contracted(p, left, -1, right, max(-2, -len(right.axes)))
    batch = broadcast(p, pair, 2)
    columns = pair[1].axes[-1:] if len(right.axes) > 1 else ()
    return Padded(p.again(node, *pair, *zeros)[0], (*batch, *pair[0].axes[-2:-1], *columns))


@pads("Gemm")
def gemm(p: Padder, node: Node, left: Padded, right: Padded, bias: Padded | None = None) -> Padded:
    require_whole(bias)
    rows, columns = node.attrs.get("transA", 0), 1 - node.attrs.get("transB", 0)
    left, right = _contracted(p, left, 1 - rows, right, 1 - columns)
    axes = (left.axes[rows], right.axes[columns])
    require_whole(*(axis for axis, own in zip(axes[::-1], bias.axes[::-1] if bias else ()) if own.capacity != 1))
    return Padded(p.again(node, left, right, bias)[0], axes)


@pads("Einsum")
def einsum(p: Padder, node: Node, *inputs: Padded) -> Padded:
    sides, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    if not arrow or "." in sides:
        raise Unhandled("its equation is not spelled out")
    operands, terms, axes = list(inputs), sides.split(","), {}
    for label in dict.fromkeys("".join(terms)):
        members = [(k, at) for k, term in enumerate(terms) for at, own in enumerate(term) if own == label]
        wide = [(k, at) for k, at in members if operands[k].axes[at].capacity != 1]
        axes[label] = matched(p, operands, wide or members)
    summed = [[at for at, label in enumerate(term) if label not in result] for term in terms]
    (y,) = p.again(node, *(p.filled(x, 0, along) for x, along in zip(operands, summed)))
    return Padded(y, tuple(axes[label] for label in result))


@pads("Softmax", "LogSoftmax")
def softmax(p: Padder, node: Node, x: Padded) -> Padded:
    along = node.attrs.get("axis", -1)
    y = Padded(p.again(node, p.filled(_tamed(p, x), -np.inf, [along]))[0], x.axes)
    return _tamed(p, y) if node.kind == "LogSoftmax" else y


@pads("LayerNormalization", "RMSNormalization")
def normalization(p: Padder, node: Node, x: Padded, *weights: Padded | None) -> list[Padded]:
    first = node.attrs.get("axis", -1) % len(x.axes)
    reach = max(len(x.axes) - first, *(len(weight.axes) for weight in weights if weight))
    require_whole(*x.axes[-reach:], *weights)
    kept = _reduced(x.axes, range(first, len(x.axes)), keep=True)
    x = x if node.attrs.get("epsilon", 1) else _tamed(p, x)
    return [Padded(y, kept if k else x.axes) for k, y in enumerate(p.again(node, x, *weights))]


def _reduced(axes: tuple[Axis, ...], along: Any, keep: bool) -> tuple[Axis, ...]:
    return tuple(Axis.fixed(1) if k in along else axis for k, axis in enumerate(axes) if keep or k not in along)


@pads(*REDUCTIONS)
def reduce(p: Padder, node: Node, x: Padded, axes: Padded | None = None) -> Padded:
    rank, dtype, keep = len(x.axes), x.tensor.dtype, node.attrs.get("keepdims", 1)
    along = [k % rank for k in p.integers(axes)] or ([] if node.attrs.get("noop_with_empty_axes") else [*range(rank)])
    neutral = {"Max": lowest(dtype), "LogSumExp": lowest(dtype), "Min": highest(dtype), "Prod": 1}
    x = x if node.kind in ("ReduceMean", "ReduceSum") else _tamed(p, x)
    x = p.filled(x, neutral.get(node.kind.removeprefix("Reduce"), 0), along)
    count = Axis.merging([x.axes[k] for k in along])
    if node.kind != "ReduceMean" or not count.is_padded:
        return Padded(p.again(node, x, axes)[0], _reduced(x.axes, along, keep))
    if not dtypes.is_float(dtype):
        raise Unhandled("it is a mean of integers")
    wide = dtype if dtype == np.float64 else np.float32
    mean = p.Div(p.ReduceSum(p.cast(x.tensor, wide), along, keepdims=keep), p.cast(p.scalar(count.size), wide))
    return Padded(p.cast(mean, dtype), _reduced(x.axes, along, keep))


@pads("ArgMax", "ArgMin")
def arg_extreme(p: Padder, node: Node, x: Padded) -> Padded:
    along = node.attrs.get("axis", 0) % len(x.axes)
    if node.attrs.get("select_last_index"):
        require_whole(x.axes[along])
    x = p.filled(gapless(p, x, along), (lowest if node.kind == "ArgMax" else highest)(x.tensor.dtype), [along])
    return Padded(p.again(node, x)[0], _reduced(x.axes, [along], node.attrs.get("keepdims", 1)))


@pads("CumSum")
def cum_sum(p: Padder, node: Node, x: Padded, axis: Padded) -> Padded:
    return Padded(p.again(node, p.filled(x, 0, p.integers(axis)), axis)[0], x.axes)


@pads(*BATCHED)
def batched(p: Padder, node: Node, x: Padded, *weights: Padded | None) -> Padded:
    require_whole(*x.axes[1:], *weights)
    if node.attrs.get("training_mode") or any(tensor.name for tensor in node.outputs[1:]):
        raise Unhandled("it works across the batch")
    y = p.again(node, x, *weights)[0]
    return Padded(y, (x.axes[0], *map(Axis.fixed, p.values[y].shape[1:])))


@pads("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
def loss(p: Padder, node: Node, scores: Padded, labels: Padded, weights: Padded | None = None) -> list[Padded]:
    require_whole(scores.axes[1], weights)
    pair = [scores, labels]
    axes = tuple(matched(p, pair, [(0, k + (k > 0)), (1, k)]) for k in range(len(labels.axes)))
    ignored = node.attrs.get("ignore_index", _UNUSED_LABEL)
    total, *rest = p.again(node, p.filled(pair[0], 0), p.filled(pair[1], ignored), weights, ignore_index=ignored)
    per_label = node.attrs.get("reduction") == "none"
    return [Padded(total, axes if per_label else ()), *(Padded(y, pair[0].axes) for y in rest)]
