"""Groups nodes into tasks: a kernel, with the cheap nodes that XLA will fuse into it."""

from collections.abc import Mapping

import networkx as nx

from ...graph import Graph, Node
from ...graph.order import dependencies
from ...graph.traits import READS_ONLY_THE_SHAPE
from .costs import cost_of, is_kernel, is_view, total


def task_graph(graph: Graph, pins: Mapping[Node, int], precision: str) -> tuple[list[int], nx.DiGraph]:
    """The positions of the nodes that only prepare shared constants and shapes, and the tasks of all the others.

    A task has its nodes' `positions`, their `cost`, its `pin` if any, and `is_work`: whether it is worth a stream.
    """
    edges = dependencies(graph)
    cheap = [not is_kernel(node) and node not in pins for node in graph.nodes]
    prepares = _preparation(graph, edges, cheap)
    leaders = _merge_into_readers(edges, [p or (c and is_view(n)) for p, c, n in zip(prepares, cheap, graph.nodes)])
    preamble = [position for position in edges if prepares[leaders[position]]]
    edges.remove_nodes_from(preamble)
    groups = _contract(edges, leaders)
    joined: dict[int, int] = {}
    for leader in sorted(groups):
        sources = {joined[source] for source in groups.pred[leader]}
        joined[leader] = sources.pop() if cheap[leader] and len(sources) == 1 else leader
    tasks = _contract(edges, {position: joined[leaders[position]] for position in edges})
    for leader, task in tasks.nodes.items():
        cost = total(cost_of(graph.nodes[position], precision) for position in task["positions"])
        task.update(cost=cost, pin=pins.get(graph.nodes[leader]), is_work=not cheap[leader])
    return preamble, tasks


def _preparation(graph: Graph, edges: nx.DiGraph, cheap: list[bool]) -> list[bool]:
    """Which nodes are cheap and read only weights, constants and the shapes of inputs."""
    fed = set(graph.inputs) - set(graph.initializers)
    prepares: list[bool] = []
    for position, node in enumerate(graph.nodes):
        reads_data = node.kind not in READS_ONLY_THE_SHAPE and not fed.isdisjoint(node.inputs)
        prepares.append(cheap[position] and not reads_data and all(prepares[p] for p in edges.pred[position]))
    return prepares


def _merge_into_readers(edges: nx.DiGraph, movable: list[bool]) -> dict[int, int]:
    """The leader of each node's group. A movable node joins the group of its readers, if they are all in one."""
    leaders: dict[int, int] = {}
    for position in reversed(list(edges)):
        readers = {leaders[reader] for reader in edges.succ[position]}
        leaders[position] = readers.pop() if movable[position] and len(readers) == 1 else position
    return leaders


def _contract(edges: nx.DiGraph, leaders: Mapping[int, int]) -> nx.DiGraph:
    groups: nx.DiGraph = nx.DiGraph()
    for position in edges:
        groups.add_node(leaders[position])
        groups.nodes[leaders[position]].setdefault("positions", []).append(position)
    groups.add_edges_from((leaders[a], leaders[b]) for a, b in edges.edges if leaders[a] != leaders[b])
    return groups
