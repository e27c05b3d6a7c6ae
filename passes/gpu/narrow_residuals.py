"""Keeps the residuals between two layer normalizations in bfloat16."""

from dataclasses import dataclass

import numpy as np
import onnx

from ...graph import Builder, Model, Node, Tensor, dtypes, prune, rewrite
from ..pipeline.base import Pass

_BFLOAT16 = dtypes.from_onnx(onnx.TensorProto.BFLOAT16)


@dataclass
class NarrowResiduals(Pass, named=False):
    """Rounds `x + f(x)` where `x` is normalized, `f` runs in bfloat16, and only a normalization reads the sum.

    That halves the memory that each normalization moves, both ways. A sum that runs on through further layers, as in a
    network that normalizes before each, stays float32: there the roundings would add up.
    """

    name = "narrow-residuals"

    def apply(self, model: Model) -> None:
        order = {node: position for position, node in enumerate(model.graph.nodes)}
        outputs, skips = set(model.graph.outputs), {}
        for node in model.graph.nodes:
            total = node.outputs[0]
            if (
                node.kind == "Add"
                and total not in outputs
                and [x.kind for x in total.outputs] == ["LayerNormalization"]
            ):
                for position, tensor in enumerate(node.inputs):
                    casts = [x for x in tensor.outputs if _rounds(x) and order.get(x, len(order)) < order[node]]
                    if casts and tensor.producer is not None and tensor.producer.kind == "LayerNormalization":
                        skips[node] = position, casts[0].outputs[0]

        def narrow(b: Builder, node: Node) -> Tensor | None:
            if node not in skips:
                return None
            position, rounded = skips[node]
            steps = [wide := b.cast(rounded, np.float32), total := b.Add(wide, node.inputs[1 - position])]
            steps += [short := b.cast(total, _BFLOAT16), b.cast(short, np.float32)]
            for tensor in steps:
                tensor.dims = rounded.dims if tensor is wide else node.outputs[0].dims
            return steps[-1]

        if skips:
            rewrite(model, narrow)
            prune(model)


def _rounds(node: Node) -> bool:
    return node.kind == "Cast" and node.inputs[0].dtype == np.float32 and node.outputs[0].dtype == _BFLOAT16
