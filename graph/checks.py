"""Verifies a model's structure without reading any weight."""

from collections.abc import Mapping

from .errors import ModelError
from .ir import Graph, Model, Node, Tensor
from .order import sort
from .schemas import signature


def check(model: Model) -> None:
    """Sorts the nodes, and raises ModelError for a cycle, a dangling tensor, a reused name or a malformed node.

    Unknown ops pass, so that compiling can list them all at once.
    """
    _check_graph(model.graph, set(), model.opsets)


def _check_graph(graph: Graph, visible: set[Tensor], opsets: Mapping[str, int]) -> None:
    sort(graph)
    written = [tensor for node in graph.nodes for tensor in node.outputs if tensor.name]
    own = [*dict.fromkeys([*graph.inputs, *graph.initializers]), *written]
    names: set[str] = set()
    for tensor in own:
        if tensor.name in names:
            raise ModelError(f"the tensor {tensor.name!r} is defined twice")
        names.add(tensor.name)
    visible.update(own)
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor.name and tensor not in visible:
                raise ModelError(f"{node.label} reads {tensor.name!r}, which no input, initializer or node defines")
        _check_node(node, opsets)
        for subgraph in node.graphs:
            _check_graph(subgraph, visible, opsets)
    for tensor in graph.outputs:
        if tensor not in visible:
            raise ModelError(f"no input, initializer or node defines the output {tensor.name!r}")
    visible.difference_update(own)


def _check_node(node: Node, opsets: Mapping[str, int]) -> None:
    if node.domain == "" and "" not in opsets:
        raise ModelError(f"{node.label} needs the default opset, which the model does not import")
    definition = signature(node.op, node.domain, opsets.get(node.domain, 1))
    if definition is None:
        return
    schema = definition.schema
    for side, found, least, most in (
        ("inputs", len(node.inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= found <= most:
            expected = least if least == most else f"at least {least}" if found < least else f"at most {most}"
            raise ModelError(f"{node.label}: expected {expected} {side}, found {found}")
    if missing := definition.required_attributes - node.attrs.keys():
        raise ModelError(f"{node.label} lacks the attribute {min(missing)!r}")
    if unknown := node.attrs.keys() - definition.attributes:
        raise ModelError(f"{node.label} has the attribute {min(unknown)!r}, unknown at opset {opsets.get(node.domain)}")
