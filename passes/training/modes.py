"""Switches Dropout and BatchNormalization between training and inference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Builder, Constant, Model, Node, Tensor, Variable, infer_types, normalize, prune, rewrite
from ...graph.edit import constant_of
from ...graph.normalize.functions import inline_functions
from ..pipeline.base import Pass

_MODAL = ("BatchNormalization", "Dropout")

# On the node that gives a running statistic's next value, with the statistic's name.
_TRACKED = "suture.tracks_statistics"

_NOT_AFTER = {"gradient": "the backward nodes would be those of the other mode"}


@dataclass
class TrainingMode(Pass):
    """Turns Dropout on, and makes BatchNormalization use the batch's statistics.

    Each running statistic's next value becomes the output `<name>_next`.

    Args:
        dropout: False leaves Dropout off.
        frozen: The names of running statistics whose layers stay in inference mode.
        unbiased: Keeps the unbiased running variance, as PyTorch does. ONNX defines the biased one.
    """

    dropout: bool = True
    frozen: Sequence[str] = ()
    unbiased: bool = False

    not_after = _NOT_AFTER

    def apply(self, model: Model) -> None:
        normalize(model)
        if any(map(statistics, model.graph.nodes)):
            infer_types(model)
        main, frozen = set(model.graph.nodes), set(self.frozen)
        latest: dict[Tensor, Tensor] = {}

        def switch(b: Builder, node: Node) -> Tensor | None:
            if node.kind == "Dropout" and self.dropout:
                node.inputs = [*node.inputs, Variable("")][:2] + [b.constant(True)]  # noqa: RUF005
                return None
            stored = statistics(node)
            if node not in main or not stored or frozen.intersection(tensor.name for tensor in stored):
                return _to_inference(b, node)
            # A layer that runs twice, as in a siamese network, carries on from its first update.
            operands = [*node.inputs[:3], *(latest.get(tensor, tensor) for tensor in stored)]
            y, *updated = self._batch_normalization(b, node, operands)
            for tensor, value in zip(stored, updated):
                value.name, value.dtype, value.shape = b.names.fresh(f"{tensor.name}_next"), tensor.dtype, tensor.shape
                latest[tensor] = value
                value.producer.metadata[_TRACKED] = tensor.name
            return y

        rewrite(model, switch)
        model.graph.outputs += latest.values()

    def _batch_normalization(self, b: Builder, node: Node, operands: list[Tensor]) -> list[Any]:
        """The result, the next mean and the next variance."""
        x, old = operands[0], operands[3:]
        y, mean, variance = b.node(node.op, operands, 3, **node.attrs | {"training_mode": 1})
        dims = x.dims or (None, None, None)
        may_be_alone = all(size == 1 for size in dims[2:]) and (dims[0] == 1 or not isinstance(dims[0], int))
        if self.unbiased or may_be_alone:
            count = b.cast(b.Div(b.Size(x), b.Size(old[0])), np.float32)
        if self.unbiased:
            share = b.Sub(variance, b.Mul(old[1], node.attrs.get("momentum", 0.9)))
            variance = b.Add(variance, b.Mul(share, b.CastLike(b.Reciprocal(b.Max(b.Sub(count, 1), 1)), share)))
        if may_be_alone:  # one value has no variance, and would come out as the bias
            stays = b.node(node.op, operands, **node.attrs | {"training_mode": None})
            has_several = b.Greater(count, 1)
            y, mean, variance = (b.Where(has_several, *pair) for pair in zip((y, mean, variance), (*stays, *old)))
        return [y, b.Identity(mean), b.Identity(variance)]


@dataclass
class InferenceMode(Pass):
    """Turns Dropout off, and makes BatchNormalization use its running statistics. The opset stays as it is."""

    not_after = _NOT_AFTER

    def apply(self, model: Model) -> None:
        if any(node.op_type in _MODAL for function in model.functions for node in function.node):
            inline_functions(model)
        if not any(map(_may_train, model.graph.all_nodes())):
            return
        unread = [t for t in model.graph.initializers if not t.outputs and t not in model.graph.inputs]
        rewrite(model, _to_inference)
        prune(model)
        model.graph.initializers += [tensor for tensor in unread if tensor not in model.graph.initializers]


def statistics(node: Node) -> list[Constant]:
    """The running mean and variance of a BatchNormalization node, if both are initializers."""
    stored = [tensor for tensor in node.inputs[3:] if isinstance(tensor, Constant)]
    return stored if node.kind == "BatchNormalization" and len(stored) == 2 else []


def updated_statistics(model: Model) -> dict[str, str]:
    """The name of the output that `TrainingMode` has added for each running statistic."""
    producers = ((tensor, tensor.producer) for tensor in model.graph.outputs)
    return {node.metadata[_TRACKED]: tensor.name for tensor, node in producers if node and _TRACKED in node.metadata}


def _may_train(node: Node) -> bool:
    if node.kind == "Dropout":
        mode = [*node.operands, None, None][2]
        stored = constant_of(mode)
        return mode is not None and (stored is None or bool(np.any(stored.values)))
    return node.kind == "BatchNormalization" and (len(node.outputs) > 1 or bool(node.attrs.get("training_mode")))


def _to_inference(b: Builder, node: Node) -> Tensor | None:
    if not _may_train(node):
        return None
    others = [tensor for tensor in node.outputs[1:] if tensor.outputs or tensor in b.model.graph.outputs]
    if node.kind == "Dropout":
        if not others:
            return node.inputs[0]
        node.inputs = node.inputs[:2]
        return None
    for stored, updated in zip(node.inputs[3:], node.outputs[1:]):
        if updated in others:
            b.Identity(stored)
            b.nodes[-1].outputs = [updated]
    node.attrs.pop("training_mode", None)
    node.outputs = node.outputs[:1]
    return None
