"""Branches and loops. A backward subgraph runs the forward one again, since its inner values are out of reach."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ....graph import Builder, Graph, Node, Tensor, Variable
from ....graph.normalize.functions import splice
from ....graph.schemas import draws
from ..activity import dependencies, may_vary
from ..backward import Backward
from ..registry import NotPortable, Terms, generic_gradient, gradient
from ..values import is_sequence, zeros_like

generic_gradient("Loop", "suture.Vjp")
generic_gradient("RNN", "GRU", "LSTM")


def _pull_back(
    b: Builder,
    graph: Graph,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    sources: Sequence[Tensor],
) -> list[Tensor]:
    """Runs a copy of `graph` on `inputs`, and gives the gradients of `sources`: inputs or captured tensors."""
    twins = dict(zip(graph.inputs, inputs))
    copy = Graph(graph.nodes, outputs=graph.outputs).copy(twins)
    seeds: dict[Tensor, Tensor] = {}
    for output, cotangent in zip(splice(b, copy), cotangents):
        if cotangent is not None:
            seeds[output] = b.Add(seeds[output], cotangent) if output in seeds else cotangent
    found = Backward(b).run(copy.nodes, seeds, sources)
    return [found.get(source) or zeros_like(b, source) for source in sources]


def _check_repeatable(node: Node) -> None:
    is_random = any(draws(inner) for graph in node.graphs for inner in graph.all_nodes())
    if is_random or any(map(is_sequence, (*dependencies(node), *node.outputs))):
        raise NotPortable


def _terms(results: Mapping[int, Tensor]) -> Terms:
    return [functools.partial(results.__getitem__, position) for position in range(max(results) + 1)]


@gradient("If")
def if_(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    condition: Tensor,
    *,
    node: Node,
    cotangents: list[Tensor | None],
    positions: list[int],
    **branches: Graph,
) -> Terms:
    _check_repeatable(node)
    reads = dependencies(node)
    sources = [reads[position] for position in positions]

    def backward(branch: Graph) -> Graph:
        return b.subgraph(lambda inner: _pull_back(inner, branch, [], cotangents, sources))

    results = b.node("If", [condition], len(sources), **{name: backward(graph) for name, graph in branches.items()})
    return _terms(dict(zip(positions, results)))


def _formal(name: str, like: Tensor) -> Variable:
    formal = Variable(name, like.dtype, None if like.dims is None else (None,) * len(like.dims))
    formal.dims = like.dims
    return formal


def _declare(outputs: Sequence[Tensor], likes: Sequence[Tensor]) -> None:
    """onnxruntime needs the rank of what a Scan's body gives."""
    for output, like in zip(outputs, likes, strict=True):
        output.dtype, output.shape, output.dims = like.dtype, _formal("", like).shape, like.dims


def _record_states(b: Builder, node: Node, count: int) -> list[Tensor]:
    """Makes a Scan also give the state that each step began with."""
    body, inner = node.attrs["body"], b.child()
    inner.metadata = {}
    states = [inner.Identity(state) for state in body.inputs[:count]]
    _declare(states, body.inputs[:count])
    body.nodes += inner.nodes
    body.outputs += states
    histories: list[Tensor] = [Variable(b.names.fresh(f"{b.scope}states"), state.dtype) for state in states]
    node.outputs.extend(histories)
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attrs:
            node.attrs[name] = [*node.attrs[name], *[0] * count]
    return histories


@gradient("Scan")
def scan(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    *inputs: Tensor,
    node: Node,
    cotangents: list[Tensor | None],
    positions: list[int],
    body: Graph,
    num_scan_inputs: int,
    **attrs: Any,
) -> Terms:
    """A Scan the other way, which carries the states' cotangents and the sums for what the body captures."""
    _check_repeatable(node)
    count, reads = len(inputs) - num_scan_inputs, dependencies(node)
    states = [k for k in range(count) if may_vary(inputs[k])]
    scanned = [k for k in positions if count <= k < len(inputs)]
    captured = [k for k in positions if k >= len(inputs)]
    seeded = {k: cotangent for k, cotangent in enumerate(cotangents) if k >= count and cotangent is not None}
    carried = [*(body.inputs[k] for k in states), *(reads[k] for k in captured)]

    def step(inner: Builder, *formals: Tensor) -> list[Tensor]:
        given = iter(formals)
        seeds = {k: next(given) for k in states}
        sums = [next(given) for _ in captured]
        values = [next(given) for _ in inputs]
        seeds |= {k: next(given) for k in seeded}
        sources = [*(values[k] for k in states), *(reads[k] for k in captured), *(values[k] for k in scanned)]
        results = _pull_back(inner, body, values, [seeds.get(k) for k in range(len(cotangents))], sources)
        for k, total in enumerate(sums, len(states)):
            results[k] = inner.Add(total, results[k])
        return results

    def setting(name: str, position: int) -> int:
        return attrs[name][position - count] if name in attrs else 0

    def layout(name: str) -> list[int]:
        of_inputs = (setting(f"scan_input_{name}", k) for k in range(count, len(inputs)))
        return [*[0] * count, *of_inputs, *(setting(f"scan_output_{name}", k) for k in seeded)]

    likes = [*carried, *body.inputs, *(body.outputs[k] for k in seeded)]
    backward = b.subgraph(step, *(_formal("step", like) for like in likes))
    _declare(backward.outputs, [*carried, *(body.inputs[k] for k in scanned)])
    starts = [cotangents[k] or zeros_like(b, inputs[k]) for k in states] + [zeros_like(b, reads[k]) for k in captured]
    results = b.node(
        "Scan",
        [*starts, *_record_states(b, node, count), *inputs[count:], *seeded.values()],
        len(backward.outputs),
        body=backward,
        num_scan_inputs=len(inputs) + len(seeded),
        scan_input_axes=layout("axes"),
        scan_input_directions=[1 - direction for direction in layout("directions")],
        scan_output_axes=[setting("scan_input_axes", k) for k in scanned] or None,
        scan_output_directions=[1 - setting("scan_input_directions", k) for k in scanned] or None,
    )
    return _terms(dict(zip([*states, *captured, *scanned], results)))
