"""The reverse sweep over a list of nodes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from ...graph import Builder, Node, Tensor, dtypes
from ...graph.errors import GradientError, abridged
from .broadcasting import unbroadcast
from .registry import RULES, NotPortable, Rule
from .vjp import generic_vjp

ORIGIN = "suture.gradient_of"


class Backward:
    def __init__(self, b: Builder) -> None:
        self._b = b

    def run(
        self, nodes: Sequence[Node], seeds: Mapping[Tensor, Tensor], sources: Collection[Tensor]
    ) -> dict[Tensor, Tensor]:
        """The gradient of each source that the seeded tensors depend on. Terms are summed in reverse node order."""
        path = active_path(nodes, sources, seeds)
        _check_rules(path)
        terms: dict[Tensor, list[Tensor]] = defaultdict(list, {tensor: [seed] for tensor, seed in seeds.items()})
        for node, positions in path.items():
            self._b.scope = f"{node.name or node.op}/grad/"
            self._b.metadata = {ORIGIN: node.name or node.outputs[0].name}
            cotangents = [self._sum(terms[output]) if output in terms else None for output in node.outputs]
            for position, term in zip(positions, self._pull_back(node, cotangents, positions), strict=True):
                term.dtype = node.inputs[position].dtype
                terms[node.inputs[position]].append(term)
        self._b.scope, self._b.metadata = "grad/", {}
        return {source: self._sum(terms[source]) for source in sources if source in terms}

    def _sum(self, terms: list[Tensor]) -> Tensor:
        while len(terms) > 1:
            terms[:2] = [self._b.Add(*terms[:2])]
        return terms[0]

    def _pull_back(self, node: Node, cotangents: list[Tensor | None], positions: list[int]) -> list[Tensor]:
        rule = RULES[node.kind]
        try:
            return self._apply(rule, node, cotangents, positions)
        except NotPortable:
            return generic_vjp(self._b, node, cotangents, positions)

    def _apply(self, rule: Rule, node: Node, cotangents: list[Tensor | None], positions: list[int]) -> list[Tensor]:
        if rule.function is None or (any(cotangents[1:]) and "cotangents" not in rule.keywords):
            raise NotPortable
        extras = {name: value for name, value in (("node", node), ("cotangents", cotangents)) if name in rule.keywords}
        terms = rule.function(self._b, cotangents[0], node.outputs[0], *node.operands, **node.attrs, **extras)
        results = []
        for position in positions:
            term = terms if callable(terms) else terms[position]
            assert term is not None, f"the rule for {node.kind} must declare operand {position} in `operands`"
            results.append(
                unbroadcast(self._b, term(), node.inputs[position], node.outputs[0]) if rule.broadcasts else term()
            )
        return results


def active_path(
    nodes: Sequence[Node], sources: Collection[Tensor], targets: Collection[Tensor]
) -> dict[Node, list[int]]:
    """The nodes between sources and targets, last first, each with the positions of the inputs that need a gradient."""
    varying = set(sources)
    candidates = {}
    for node in nodes:
        rule = RULES.get(node.kind)
        reads = [*node.inputs, *(tensor for graph in node.graphs for tensor in graph.captures())]
        positions = [k for k, tensor in enumerate(reads) if tensor in varying and (not rule or rule.differentiates(k))]
        if positions:
            candidates[node] = positions, reads
            varying.update(t for t in node.outputs if t.dtype is None or dtypes.is_float(t.dtype))
    useful = varying.intersection(targets)
    path = {}
    for node, (positions, reads) in reversed(candidates.items()):
        if not useful.isdisjoint(node.outputs):
            path[node] = positions
            useful.update(reads[position] for position in positions)
    return path


def _check_rules(path: Collection[Node]) -> None:
    missing = defaultdict(list)
    for node in path:
        if node.kind not in RULES:
            missing[node.kind].insert(0, repr(node.name or node.outputs[0].name))
    if missing:
        lines = [f"  {kind}: {abridged(names, 3)}" for kind, names in sorted(missing.items())]
        raise GradientError("\n".join(["the gradient passes through ops that have no rule:", *lines]))
