"""What can be said of a model before tracing: whether it can be lowered, and what must be known while tracing."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from ..graph import Constant, Model, Node, Tensor
from ..graph.errors import UnsupportedError, abridged
from ..graph.functions import has_standard_body, key_of, local_functions
from ..graph.parameters import parameters, shape_constants
from ..graph.schemas import is_random
from .registry import RULES

_READS_ONLY_THE_SHAPE = {"Shape", "Size"}
_MAX_COMPILED_IN_SIZE = 1024


def unsupported_nodes(model: Model) -> dict[str, list[Node]]:
    functions = local_functions(model)
    missing = defaultdict(list)
    for node in model.graph.all_nodes():
        if not (RULES.get(node.kind) or key_of(node) in functions or has_standard_body(node, model.opsets)):
            missing[node.kind].append(node)
    return dict(sorted(missing.items()))


def check_supported(model: Model) -> None:
    if missing := unsupported_nodes(model):
        lines = [
            f"  {kind}: {abridged((repr(node.name or node.outputs[0].name) for node in nodes), 3)}"
            for kind, nodes in missing.items()
        ]
        raise UnsupportedError("\n".join(["the model uses ops that Suture cannot lower:", *lines]))


class TraceTimeValues:
    """Finds the part of a graph that is computed while tracing.

    Args:
        variable: Initializers that must stay arguments, because they are trained.

    Attributes:
        nodes: The nodes that lead to an operand which a rule needs to know, from shapes and constants alone.
        initializers: The small initializers that are compiled in. All others are arguments.
        inputs: The graph inputs that are themselves such an operand, like a fed Reshape target.
    """

    def __init__(self, model: Model, variable: Collection[str] = ()) -> None:
        candidates = {
            tensor
            for tensor in model.graph.initializers
            if tensor.weight.size <= _MAX_COMPILED_IN_SIZE and tensor.name not in variable
        }
        self.nodes: set[Node] = set()
        self.initializers: set[Constant] = shape_constants(model) & candidates
        self.inputs: set[Tensor] = set()
        needed, hinted = _operands_to_know(model)
        self.inputs.update(tensor for tensor in model.graph.inputs if tensor in needed)
        self._collect(needed, _derivable(model, candidates))
        self._collect(hinted, _derivable(model, candidates - set(parameters(model))))

    def _collect(self, wanted: set[Tensor], derivable: set[Tensor]) -> None:
        pending = list(wanted & derivable)
        while pending:
            tensor = pending.pop()
            if isinstance(tensor, Constant):
                self.initializers.add(tensor)
            elif (node := tensor.producer) is not None and node not in self.nodes:
                self.nodes.add(node)
                if node.kind not in _READS_ONLY_THE_SHAPE:
                    pending += node.reads()


def _operands_to_know(model: Model) -> tuple[set[Tensor], set[Tensor]]:
    needed: set[Tensor] = set()
    hinted: set[Tensor] = set()
    for node in model.graph.all_nodes():
        # A Vjp node starts with the inputs of the op that it differentiates.
        if rule := RULES.get(node.attrs.get("forward_op", node.kind)):
            needed.update(tensor for position, tensor in enumerate(node.inputs) if position in rule.known)
            hinted.update(tensor for position, tensor in enumerate(node.inputs) if position in rule.hints)
    return needed, hinted


def _derivable(model: Model, constants: set[Constant]) -> set[Tensor]:
    """The tensors that follow from `constants` and from shapes."""
    derivable: set[Tensor] = {*constants}
    for node in _in_running_order(model.graph.nodes):
        if node.kind in _READS_ONLY_THE_SHAPE or (derivable.issuperset(node.reads()) and not is_random(node.kind)):
            derivable.update(node.outputs)
    return derivable


def _in_running_order(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        for graph in node.graphs:
            yield from _in_running_order(graph.nodes)
        yield node
