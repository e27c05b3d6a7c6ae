"""Stores equal initializers once."""

from dataclasses import dataclass

from ..graph import Constant, Model, Node, Tensor, dtypes, normalize
from ..graph.parameters.selection import shape_constants
from ..graph.weights.aliases import alias, is_alias, replace_everywhere, unshare
from ..graph.weights.equality import DistinctWeights
from ..graph.weights.handles import SparseWeight, TransposedWeight, Weight
from .pipeline.base import Pass


@dataclass
class ShareInitializers(Pass):
    """Stores equal initializers once, those of subgraphs too, and a matrix once with its transpose.

    A merged name lives on as an Identity or Transpose of the one that is kept, so the two can still be replaced or
    trained apart. An initializer that is also an input stays one, and is stored once only as external data.

    Args:
        transposed: Whether to look for transposed copies.
    """

    transposed: bool = True

    def apply(self, model: Model) -> None:
        normalize(model)
        unshare(model, lambda node: node.op == "Identity")  # or an alias could come to read another alias
        graph = model.graph
        inputs = set(graph.inputs)
        nameless = shape_constants(model) - set(graph.outputs)  # other tools look for these as initializers
        distinct = DistinctWeights()
        owners: dict[Weight, Constant] = {}
        aliases: list[Node] = []
        replacements: dict[Tensor, Tensor] = {}
        for tensor in sorted(graph.initializers, key=_rank_as_owner):
            if tensor in inputs or isinstance(tensor.weight, SparseWeight):
                continue
            equal = distinct.find(tensor.weight)
            mirrored = None if equal or not self._may_mirror(tensor) else distinct.find(TransposedWeight(tensor.weight))
            if (match := equal or mirrored) is None:
                owners[distinct.add(tensor.weight)] = tensor
            elif equal and tensor in nameless:
                replacements[tensor] = owners[match]
            else:
                aliases.append(alias(tensor, owners[match], transposed=not equal))
                replacements[tensor] = aliases[-1].outputs[0]
        graph.initializers = [tensor for tensor in graph.initializers if tensor not in replacements]
        graph.nodes = aliases + graph.nodes
        replace_everywhere(model, replacements)

    def _may_mirror(self, tensor: Constant) -> bool:
        # A quantized matrix stays an initializer, or runtimes would no longer fuse its dequantization.
        return self.transposed and dtypes.is_float(tensor.dtype) and len(tensor.shape) == 2 and min(tensor.shape) > 1


def _rank_as_owner(tensor: Constant) -> bool:
    """A table that is gathered from comes first, since only a product takes a transposed operand for free."""
    return not any(node.kind == "Gather" or is_alias(node) for node in tensor.outputs)
