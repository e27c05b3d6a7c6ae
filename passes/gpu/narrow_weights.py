"""Holds a weight in 16 bits if that is the only way in which it is read."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ...graph import Model, Tensor, dtypes, rewrite
from ...graph.weights.prepared import NarrowedWeight
from ..mixed_precision import HALF_TYPES
from ..pipeline.base import Pass


@dataclass
class NarrowWeights(Pass, named=False):
    """Gives such a weight a handle that rounds it, and drops its casts. It keeps its name, and is not read.

    Args:
        trained: The names of weights that must keep their precision.
    """

    trained: Collection[str] = ()

    name = "narrow-weights"

    def apply(self, model: Model) -> None:
        graph, narrowed = model.graph, set[Tensor]()
        interface = {*graph.inputs, *(tensor for each in graph.walk() for tensor in each.outputs)}
        for tensor in graph.initializers:
            types = {node.attrs["to"] if node.kind == "Cast" else 0 for node in tensor.outputs}
            is_free = tensor.dtype == np.float32 and tensor not in interface and tensor.name not in self.trained
            if is_free and len(types) == 1 and (to := types.pop()) in HALF_TYPES.values():
                tensor.weight = NarrowedWeight(tensor.weight, dtypes.from_onnx(to))
                narrowed.add(tensor)
        if narrowed:
            rewrite(model, lambda b, node: node.inputs if node.kind == "Cast" and node.inputs[0] in narrowed else None)
