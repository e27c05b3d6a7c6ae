"""Attributes that became inputs, changed their spelling or default, or went away."""

from typing import Any

import numpy as np
import onnx

from ...builder import Builder
from ...ir import Node
from .registry import Upgrade, changed, set_operands

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_SAMPLING_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _became_inputs(*names: str, first: int = 1) -> Upgrade:
    """Integer attributes that are now inputs, from position `first` on."""

    def step(b: Builder, node: Node) -> None:
        values = [node.attrs.pop(name, None) for name in names]
        set_operands(node, first, [None if value is None else b.constant(value, np.int64) for value in values])

    return step


def _dropped(name: str) -> Upgrade:
    def step(b: Builder, node: Node) -> None:
        node.attrs.pop(name, None)

    return step


def _had_defaults(**defaults: Any) -> Upgrade:
    def step(b: Builder, node: Node) -> None:
        node.attrs = defaults | dict(node.attrs)

    return step


changed(4, "Concat")(_had_defaults(axis=1))
changed(5, "Reshape")(_became_inputs("shape"))
changed(6, "Selu")(_had_defaults(alpha=1.6732, gamma=1.0507))
changed(7, "BatchNormalization", "Dropout")(_dropped("is_test"))
changed(7, "Gemm")(_dropped("broadcast"))
changed(7, "GRU", "LSTM", "RNN")(_dropped("output_sequence"))
changed(10, "Slice")(_became_inputs("starts", "ends", "axes"))
changed(13, "ReduceSum", "Squeeze", "Unsqueeze")(_became_inputs("axes"))
changed(13, "Split")(_became_inputs("split"))
changed(21, "MeanVarianceNormalization")(_had_defaults(axes=[0, 2, 3]))  # the full checker misses this default
changed(16, "RoiAlign")(_had_defaults(coordinate_transformation_mode="output_half_pixel"))
changed(18, *(f"Reduce{name}" for name in _REDUCTIONS))(_became_inputs("axes"))
changed(20, "DFT")(_had_defaults(axis=1))
changed(20, "DFT")(_became_inputs("axis", first=2))


@changed(2, "LpPool", "GlobalLpPool")
def _whole_power(b: Builder, node: Node) -> None:
    node.attrs["p"] = int(node.attrs.get("p", 2))


@changed(2, "Pad")
def _paddings(b: Builder, node: Node) -> None:
    node.attrs["pads"] = node.attrs.pop("paddings")


@changed(6, "Cast")
def _named_type(b: Builder, node: Node) -> None:
    node.attrs["to"] = onnx.TensorProto.DataType.Value(node.attrs["to"])


@changed(10, "TopK")
def _top_k(b: Builder, node: Node) -> None:
    set_operands(node, 1, [b.constant([node.attrs.pop("k")], np.int64)])


@changed(11, "Clip")
def _clip(b: Builder, node: Node) -> None:
    bounds = [node.attrs.pop(name, None) for name in ("min", "max")]
    with np.errstate(over="ignore"):  # exporters write float32's largest value for "no bound", whatever the type
        set_operands(node, 1, [None if bound is None else b.like(bound, node.inputs[0]) for bound in bounds])


@changed(11, "Pad")
def _pad(b: Builder, node: Node) -> None:
    value = node.attrs.pop("value", 0.0)
    set_operands(node, 1, [b.constant(node.attrs.pop("pads"), np.int64), b.like(value, node.inputs[0])])


@changed(18, "Split")
def _split(b: Builder, node: Node) -> None:
    if not any(node.operands[1:]):
        set_operands(node, 1, [])
        node.attrs["num_outputs"] = len(node.outputs)


@changed(20, "GridSample")
def _sampling_mode(b: Builder, node: Node) -> None:
    mode = node.attrs.get("mode", "linear")
    node.attrs["mode"] = _SAMPLING_MODES.get(mode, mode)
