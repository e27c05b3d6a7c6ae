"""Restores the tie between an embedding and an output layer."""

from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Constant, Model, Tensor, prune
from ...graph.edit import substitute
from ...graph.parameters.selection import parameters
from ..pipeline.base import Pass


@dataclass
class Tie(Pass):
    """Makes a MatMul whose weight is an embedding table transposed, to the bit, read that table.

    TorchScript folds the transpose of a tied output layer into a second weight, which would be trained on its own.
    """

    not_after = {"gradient": "the two weights would already have a gradient each"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        matrices = [t for t in parameters(model) if len(t.shape) == 2 and t.outputs and t not in model.graph.inputs]
        tables = [tensor for tensor in matrices if any(node.kind == "Gather" for node in tensor.outputs)]
        b = Builder(model)
        ties: dict[Tensor, Tensor] = {}
        for tensor in matrices:
            if all(node.kind == "MatMul" for node in tensor.outputs):
                table = next((table for table in tables if _is_transpose(tensor, table)), None)
                if table is not None:
                    ties[tensor] = b.Transpose(table, perm=[1, 0])
        if ties:
            model.graph.nodes[:0] = b.nodes
            substitute(model, ties)
            prune(model)


def _is_transpose(tensor: Constant, table: Constant) -> bool:
    if (tensor.dtype, tuple(tensor.shape)[::-1]) != (table.dtype, tuple(table.shape)):
        return False
    return np.array_equal(tensor.values[:1], table.values.T[:1]) and np.array_equal(tensor.values, table.values.T)
