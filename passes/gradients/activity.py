"""Which nodes a gradient passes through, and what is done about those that have no rule."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from ...graph import Builder, Model, Node, Tensor, dtypes, infer_types, normalize, rewrite
from ...graph.errors import GradientError, abridged
from ...graph.normalize.functions import has_standard_body, inline_functions, splice, standard_body
from .registry import RULES

# Nodes, last first, each with the positions in its `dependencies` that need a gradient.
Path = dict[Node, list[int]]


def dependencies(node: Node) -> list[Tensor]:
    """The node's inputs, then what its subgraphs capture."""
    return [*node.inputs, *dict.fromkeys(tensor for graph in node.graphs for tensor in graph.captures())]


def may_vary(tensor: Tensor) -> bool:
    return bool(tensor.name) and (tensor.dtype is None or dtypes.is_float(tensor.dtype))


def active_path(
    nodes: Sequence[Node], sources: Collection[Tensor], targets: Collection[Tensor], stops: Collection[Tensor] = ()
) -> Path:
    """The nodes between sources and targets. No gradient passes through a tensor in `stops`."""
    stops = set(stops)
    varying = set(sources) - stops
    candidates = {}
    for node in nodes:
        rule = RULES.get(node.kind)
        reads = dependencies(node)
        positions = [k for k, tensor in enumerate(reads) if tensor in varying and (not rule or rule.differentiates(k))]
        if positions:
            candidates[node] = positions, reads
            varying.update(tensor for tensor in node.outputs if may_vary(tensor) and tensor not in stops)
    useful = varying.intersection(targets)
    path = {}
    for node, (positions, reads) in reversed(candidates.items()):
        if not useful.isdisjoint(node.outputs):
            path[node] = positions
            useful.update(reads[position] for position in positions)
    return path


def prepare(model: Model) -> None:
    """Brings a model to the form that rules are written for. Kernels that have a rule stay whole."""
    # A Vjp with a body is inlined, so that the gradient of a portable gradient is portable.
    inline_functions(model, keep=lambda kind: kind in RULES and kind != "suture.Vjp")
    normalize(model)
    infer_types(model)


def open_bodies(model: Model, find_path: Callable[[], Path]) -> None:
    """Replaces the ops on a path that have no rule with ONNX's definitions of them. Reports all that have neither."""
    while ruleless := [node for node in _with_nested(find_path()) if node.kind not in RULES]:
        _refuse([node for node in ruleless if not has_standard_body(node, model.opsets)])
        _open(model, set(ruleless))
        prepare(model)


def _open(model: Model, nodes: set[Node]) -> None:
    def body_of(b: Builder, node: Node) -> list[Tensor] | None:
        if node not in nodes:
            return None
        if (body := standard_body(node, model.opsets, node.operands)) is None:
            raise GradientError(f"ONNX gives no definition of {node.label} for the types that it has here")
        return splice(b, body)

    rewrite(model, body_of)


def _with_nested(path: Path) -> Iterator[Node]:
    for node, positions in path.items():
        yield node
        for graph in node.graphs:
            reads = dependencies(node)
            sources = [*filter(may_vary, graph.inputs), *(reads[position] for position in positions)]
            yield from _with_nested(active_path(graph.nodes, sources, graph.outputs))


def _refuse(nodes: Sequence[Node]) -> None:
    missing = defaultdict(list)
    for node in reversed(nodes):
        missing[node.kind].append(repr(node.name or node.outputs[0].name))
    if missing:
        lines = [f"  {kind}: {abridged(names, 3)}" for kind, names in sorted(missing.items())]
        advice = "Register each with suture.gradient or suture.lowers(differentiable=True), or name it in stop=."
        raise GradientError("\n".join(["the gradient passes through ops that have no rule:", *lines, advice]))
