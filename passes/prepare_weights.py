"""Takes the rearranging of weights out of a graph, for the runtime to do once."""

from dataclasses import dataclass

from ..graph import Builder, Constant, Model, Node, Tensor, prune, rewrite
from ..graph.weights.templates import PreparedWeight
from .pipeline.base import Pass

# Prepared weights are held beside the file's own. Past this much for one graph, the rest is rearranged in each call.
MAX_PREPARED_BYTES = 1 << 29


@dataclass
class PrepareWeights(Pass, named=False):
    """Replaces each rearrangement of a weight that is not an input, and so is not trained, with a `PreparedWeight`."""

    name = "prepare-weights"

    def apply(self, model: Model) -> None:
        fixed = set(model.graph.initializers).difference(model.graph.inputs)
        room = MAX_PREPARED_BYTES

        def prepare(b: Builder, node: Node) -> Tensor | None:
            nonlocal room
            if node.kind != "suture.ArrangeFilters" or node.inputs[0] not in fixed or node.outputs[0].dims is None:
                return None
            if (weight := PreparedWeight(node)).nbytes > room:
                return None
            room -= weight.nbytes
            model.graph.initializers.append(Constant(b.names.fresh(f"{weight.source}.prepared"), weight))
            return model.graph.initializers[-1]

        if any(node.kind == "suture.ArrangeFilters" for node in model.graph.all_nodes()):
            rewrite(model, prepare)
            prune(model)
