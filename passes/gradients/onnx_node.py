"""ONNX's own Gradient node, which names a part of the graph in its attributes."""

from ...graph import Builder, Graph, Model, Node, Tensor, infer_types, rewrite
from ...graph.errors import GradientError, suggestion
from ...graph.normalize.functions import splice
from ...graph.order import sort
from .activity import active_path, open_bodies, prepare
from .backward import Backward
from .values import zeros_like

_DOMAIN = "ai.onnx.preview.training"


def expand_gradient_nodes(model: Model) -> None:
    """Replaces each Gradient node with the nodes that compute it. It must run before anything renames or prunes."""
    if _DOMAIN not in model.opsets or _first_ready(model) is None:
        return
    prepare(model)
    while node := _first_ready(model):
        _expand(model, node)
        sort(model.graph)
        infer_types(model)
    if not any(node.domain == _DOMAIN for node in model.graph.all_nodes()):
        model.opsets.pop(_DOMAIN, None)


def _first_ready(model: Model) -> Node | None:
    pending = [node for node in model.graph.nodes if node.kind == f"{_DOMAIN}.Gradient"]
    tensors = {tensor.name: tensor for tensor in model.graph.defined()}
    for node in pending:
        if set(pending).isdisjoint(_region(model, [], tensors.get(node.attrs["y"]))):
            return node
    if pending:
        raise GradientError(f"{pending[0].label} differentiates its own result")
    return None


def _expand(model: Model, node: Node) -> None:
    def named() -> tuple[list[Tensor], list[Tensor], Tensor]:
        tensors = {tensor.name: tensor for tensor in model.graph.defined()}
        xs, zs, y = node.attrs["xs"], node.attrs.get("zs", []), node.attrs["y"]
        for name in (*xs, *zs, y):
            if name not in tensors:
                raise GradientError(f"{node.label} names {name!r}, which the graph lacks.{suggestion(name, tensors)}")
        return [tensors[name] for name in xs], [tensors[name] for name in zs], tensors[y]

    def find_path() -> dict[Node, list[int]]:
        xs, zs, y = named()
        return active_path(_region(model, [*xs, *zs], y), xs, [y])

    open_bodies(model, find_path)
    xs, zs, y = named()
    if len(node.inputs) != len(xs) + len(zs):
        raise GradientError(f"{node.label}: expected {len(xs) + len(zs)} inputs, found {len(node.inputs)}")

    def gradients(b: Builder, candidate: Node) -> list[Tensor] | None:
        return _differentiate(b, node, region, [*xs, *zs], len(xs), y) if candidate is node else None

    region = _region(model, [*xs, *zs], y)
    rewrite(model, gradients)


def _differentiate(
    b: Builder, node: Node, nodes: list[Node], free: list[Tensor], count: int, y: Tensor
) -> list[Tensor]:
    sources = free[:count]
    if list(node.inputs) != free:  # the node asks for the gradient at other values than the graph's own
        twins: dict[Tensor, Tensor] = {tensor: b.Identity(value) for tensor, value in zip(free, node.inputs)}
        for twin, value in zip(twins.values(), node.inputs):
            twin.dims = value.dims
        region = Graph(nodes, outputs=[y]).copy(twins)
        for tensor in (tensor for graph in region.walk() for tensor in graph.defined()):
            tensor.shape, tensor.dims = None, tensor.dims and (None,) * len(tensor.dims)
        (y,), nodes, sources = splice(b, region), region.nodes, [twins[source] for source in sources]
    found = Backward(b).run(nodes, {y: b.Expand(b.like(1, y), b.shape(y))}, sources)
    return [b.Identity(found.get(source) or zeros_like(b, source)) for source in sources]


def _region(model: Model, free: list[Tensor], y: Tensor | None) -> list[Node]:
    """The nodes that compute `y` from the tensors in `free`."""
    wanted, nodes = {y}.difference(free), []
    for node in reversed(model.graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(tensor for tensor in node.reads() if tensor not in free)
    return nodes[::-1]
