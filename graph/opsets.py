"""Brings ops written for an old opset to the form that they have at MIN_OPSET."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from .builder import Builder
from .edit import rewrite
from .errors import UnsupportedError
from .ir import Model, Node, Tensor, Variable
from .schemas import MIN_OPSET

# Changes a node in place, or returns the tensors that replace its outputs.
Upgrade = Callable[[Builder, Node], Tensor | Sequence[Tensor] | None]

_UPGRADES: dict[str, list[tuple[int, Upgrade]]] = {}


def upgrade_opset(model: Model) -> None:
    version = model.opsets.get("", MIN_OPSET)
    if version > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model uses opset {version}, and onnx {onnx.__version__} ends at {onnx.defs.onnx_opset_version()}"
        )
    model.opsets[""] = max(version, MIN_OPSET)
    model.header.ir_version = max(model.header.ir_version, 10)
    if version >= MIN_OPSET:
        return

    def upgrade(b: Builder, node: Node) -> Tensor | Sequence[Tensor] | None:
        for changed_in, step in _UPGRADES.get(node.kind, ()):
            if version < changed_in and (results := step(b, node)) is not None:
                return results
        return None

    rewrite(model, upgrade)


def changed(version: int, *ops: str) -> Callable[[Upgrade], Upgrade]:
    """Registers what `ops` need in a model older than `version`. An op's steps run in the order of this file."""

    def register(step: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES.setdefault(op, []).append((version, step))
        return step

    return register


def _set_operands(node: Node, first: int, operands: Sequence[Tensor | None]) -> None:
    for position, tensor in enumerate(operands, first):
        if tensor is not None:
            node.inputs.extend([Variable("") for _ in range(position - len(node.inputs))] + [tensor])


def _became_inputs(*names: str, first: int = 1) -> Upgrade:
    """Integer attributes that are now inputs, from position `first` on."""

    def step(b: Builder, node: Node) -> None:
        values = [node.attrs.pop(name, None) for name in names]
        _set_operands(node, first, [None if value is None else b.constant(value, np.int64) for value in values])

    return step


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

changed(5, "Reshape")(_became_inputs("shape"))
changed(10, "Slice")(_became_inputs("starts", "ends", "axes"))
changed(13, "ReduceSum", "Squeeze", "Unsqueeze")(_became_inputs("axes"))
changed(13, "Split")(_became_inputs("split"))
changed(18, *(f"Reduce{name}" for name in _REDUCTIONS))(_became_inputs("axes"))


@changed(18, "Split")
def _split(b: Builder, node: Node) -> None:
    if not any(node.operands[1:]):
        node.attrs["num_outputs"] = len(node.outputs)


@changed(10, "TopK")
def _top_k(b: Builder, node: Node) -> None:
    node.inputs.append(b.constant([node.attrs.pop("k")], np.int64))


@changed(11, "Clip")
def _clip(b: Builder, node: Node) -> None:
    bounds = [node.attrs.pop(name, None) for name in ("min", "max")]
    _set_operands(node, 1, [None if bound is None else b.like(bound, node.inputs[0]) for bound in bounds])


@changed(11, "Pad")
def _pad(b: Builder, node: Node) -> None:
    value = node.attrs.pop("value", 0.0)
    _set_operands(node, 1, [b.constant(node.attrs.pop("pads"), np.int64), b.like(value, node.inputs[0])])


@changed(12, "Dropout")
def _dropout(b: Builder, node: Node) -> None:
    node.inputs.append(b.constant(node.attrs.pop("ratio", 0.5), np.float32))


@changed(13, "Softmax", "LogSoftmax", "Hardmax")
def _flattening_softmax(b: Builder, node: Node) -> Tensor | None:
    """The old forms work on all axes from `axis` on, taken together."""
    x, axis = node.inputs[0], node.attrs.setdefault("axis", 1)
    if axis == -1 or axis + 1 == x.rank:
        return None
    (rows,) = b.node(node.op, [b.Flatten(x, axis=axis)], axis=-1)
    return b.Reshape(rows, b.Shape(x), allowzero=1)
