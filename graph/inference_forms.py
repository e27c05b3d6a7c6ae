"""Nodes for which ONNX infers another shape than they compute, restated so that it infers the right one, or none."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .edit import constant_of
from .ir import MAX_RANK, Node, Tensor, Variable


def restated(node: Node) -> list[Node]:
    """The nodes to show to ONNX's inference for this one. New ones share only names with the graph."""
    return _RESTATED[node.kind](node) if node.kind in _RESTATED else [node]


def _node(op: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], attrs: dict[str, Any]) -> Node:
    return Node(op, "", attrs, [Variable(t.name) for t in inputs], [Variable(t.name) for t in outputs])


def _of_the_same_rank(node: Node) -> list[Node]:
    return [_node("Tile", [node.inputs[0], Variable("suture: repeats that nothing defines")], node.outputs, {})]


def _window(node: Node) -> list[Node]:
    attrs, auto_pad = dict(node.attrs), node.attrs.get("auto_pad") or "NOTSET"
    if auto_pad != "NOTSET":
        attrs.pop("pads", None)
    if attrs.pop("ceil_mode", 0) and not auto_pad.startswith("SAME"):
        # ONNX would count a last window that starts in the padding. Rounding up is more padding at the end.
        rank = len(kernel := attrs["kernel_shape"])
        pads = attrs.get("pads") or [0] * 2 * rank
        strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
        ends = [
            max(min(end + stride - 1, (size - 1) * dilation, 2**62), -(2**62))
            for end, stride, size, dilation in zip(pads[rank:], strides, kernel, dilations)
        ]
        attrs |= {"auto_pad": "NOTSET", "pads": [*pads[:rank], *ends]}
    return [_node(node.op, node.inputs, node.outputs, attrs)]


def _conv_transpose(node: Node) -> list[Node]:
    if node.attrs.get("output_shape"):  # ONNX drops the axes of one that is smaller than the input
        return _of_the_same_rank(node)
    if not node.attrs.get("auto_pad", "").startswith("SAME"):
        return _window(node)
    # The result is the input times the strides, whatever the kernel and `output_padding` are.
    attrs = {name: value for name, value in node.attrs.items() if name in ("auto_pad", "group", "strides")}
    if "strides" in attrs:
        attrs["kernel_shape"] = attrs["strides"]
    return [_node(node.op, node.inputs, node.outputs, attrs)]


def _einsum(node: Node) -> list[Node]:
    """ONNX takes a letter's size from its first operand, though that may be a 1 that broadcasts. So each goes first."""
    left, arrow, right = node.attrs["equation"].partition("->")
    terms = left.split(",")
    is_shared = any(left.count(letter) > 1 for letter in right if letter.isalpha())
    if not is_shared or not len(terms) == len(node.inputs) <= MAX_RANK:
        return [node]
    turns = []
    for first in range(len(terms)):
        equation = ",".join(terms[first:] + terms[:first]) + arrow + right
        result = Variable(f"suture: {node.outputs[0].name} with operand {first} first")
        turns.append(_node("Einsum", [*node.inputs[first:], *node.inputs[:first]], [result], {"equation": equation}))
    return [*turns, _node("Max", [turn.outputs[0] for turn in turns], node.outputs, {})]


def _resize(node: Node) -> list[Node]:
    """ONNX takes 2.8 of 10 for 27, since it multiplies a float32 scale in float64. Only a short fraction is safe."""
    scales = constant_of(node.operands[min(2, len(node.inputs) - 1)])
    is_readable = scales is not None and scales.dtype == np.float32 and scales.weight.size <= MAX_RANK
    values = scales.values.ravel().tolist() if scales and is_readable else node.attrs.get("scales", [])
    return _of_the_same_rank(node) if any(scale % 2**-8 for scale in values) else [node]


def _squeeze(node: Node) -> list[Node]:
    """An empty list of axes means all, as no list does."""
    axes = constant_of(node.operands[-1]) if len(node.inputs) > 1 else None
    is_empty = node.attrs.get("axes") == [] or (axes is not None and not axes.weight.size)
    return [_node("Squeeze", node.inputs[:1], node.outputs, {}) if is_empty else node]


def _stft(node: Node) -> list[Node]:
    """Before 1.24, ONNX's inference takes the default of `onesided` for 0."""
    return [_node("STFT", node.inputs, node.outputs, {"onesided": 1} | node.attrs)]


_RESTATED: dict[str, Callable[[Node], list[Node]]] = {
    **dict.fromkeys(["AveragePool", "Conv", "ConvInteger", "LpPool", "MaxPool", "QLinearConv"], _window),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Squeeze": _squeeze,
    "STFT": _stft,
}
