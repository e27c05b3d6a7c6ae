"""An order for a graph's nodes that needs few cuts, and what each piece between cuts reads."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor
from .analysis import TraceTimeValues, size_arithmetic

_MEASURES_ITS_OUTPUT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
_LIST_OPS = {"SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"}
_PASSES_ON = {"Identity", "Optional", "OptionalGetElement", "OptionalHasElement"}

# Within one round: first the plain work, then the nodes that may cut, side by side, then those for the host.
_WORKS, _ASKS, _LEAVES = range(3)
# XLA's time to compile grows with the square of a program's length, which begins to show at about this many nodes.
MAX_WHOLE_SIZE = 20_000
_PIECE_SIZE = 4_000


@dataclass(frozen=True, eq=False)
class Stretch:
    """The nodes from `start` up to the next one for the host. A cut may end their piece sooner.

    Attributes:
        weights: The weights that they read.
        reads: The other earlier tensors that they read, except those that are compiled in.
    """

    schedule: Schedule
    start: int
    end: int
    weights: list[Tensor]
    reads: list[Tensor]

    @property
    def is_whole(self) -> bool:
        return self.end - self.start == len(self.schedule.nodes)


class Schedule:
    """Orders a graph in rounds. A round computes only what its cuts wait for, and all of these cuts are made at once.

    Args:
        host: The nodes that XLA cannot express.
        repeats: Whether the host calls this graph in a loop. It then keeps the sequences to itself, since they would
            make each call's signature long, and new.

    Attributes:
        last_read: The position of each tensor's last reader; past the end for an output.
        untraced: The nodes that the host runs, whatever their operands.
        writes_outputs: Whether every output comes from a node.
        is_too_long: Whether the graph is compiled in pieces even where nothing cuts it.
    """

    def __init__(
        self,
        graph: Graph,
        early: TraceTimeValues,
        host: Collection[Node],
        weights: Collection[Tensor],
        repeats: bool = False,
    ) -> None:
        self.graph, self.early, self.host, self.weights = graph, early, host, weights
        self.reads = {node: node.reads() for node in graph.nodes}
        self.untraced = {node for node in graph.nodes if node in host}
        for node in graph.nodes if repeats else ():
            source = node.inputs[0].producer if node.inputs else None
            is_from_host = source not in self.reads or source in self.untraced
            if is_from_host and (node.kind in _LIST_OPS or node.kind in _PASSES_ON):
                self.untraced.add(node)
        self._turns = self._assign_turns()
        self.nodes = sorted(graph.nodes, key=self._turns.__getitem__)
        self.last_read = {tensor: at for at, node in enumerate(self.nodes) for tensor in self.reads[node]}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.nodes))
        self.writes_outputs = all(tensor.producer in self.reads for tensor in graph.outputs)
        self.is_too_long = sum(node.kind != "Constant" for node in graph.nodes) > MAX_WHOLE_SIZE
        self._repeats = repeats
        self._stretches: dict[int, Stretch] = {}
        self._inner: dict[Graph, Schedule] = {}

    def stretch(self, start: int) -> Stretch:
        if start not in self._stretches:
            limit = min(start + _PIECE_SIZE, len(self.nodes)) if self.is_too_long else len(self.nodes)
            ends = (at for at in range(start, limit) if self.nodes[at] in self.untraced)
            nodes = self.nodes[start : next(ends, limit)]
            written = {tensor for node in nodes for tensor in node.outputs}
            read = [t for t in dict.fromkeys(t for node in nodes for t in self.reads[node]) if t not in written]
            weights = [tensor for tensor in read if tensor in self.weights]
            others = [tensor for tensor in read if tensor not in self.weights and not self.is_compiled_in(tensor)]
            self._stretches.setdefault(start, Stretch(self, start, start + len(nodes), weights, others))
        return self._stretches[start]

    def is_compiled_in(self, tensor: Tensor) -> bool:
        return tensor in self.early.initializers and tensor not in self.early.inputs

    def inner(self, node: Node, graph: Graph) -> Schedule:
        """The schedule of a subgraph that the host calls."""
        if graph not in self._inner:
            repeats = self._repeats or node.kind != "If"
            self._inner.setdefault(graph, Schedule(graph, self.early, self.host, self.weights, repeats))
        return self._inner[graph]

    def peers(self, position: int) -> range:
        """The positions after this one whose nodes may cut in the same round. None reads another's output."""
        turn, end = self._turns[self.nodes[position]], position + 1
        while turn[1] == _ASKS and end < len(self.nodes) and self._turns[self.nodes[end]] == turn:
            end += 1
        return range(position + 1, end)

    def size_sources(self, nodes: Collection[Node]) -> list[Tensor]:
        """The tensors from which `nodes`, among themselves, work out the operands that they need to know."""
        sizes = [tensor for node in nodes for tensor in self.early.sizes_for(node)]
        arithmetic = size_arithmetic(sizes, set(nodes))
        sizes += [tensor for node in nodes if node in arithmetic for tensor in node.inputs]
        return [tensor for tensor in dict.fromkeys(sizes) if tensor.producer not in arithmetic]

    def _assign_turns(self) -> dict[Node, tuple[float, int]]:
        available: dict[Tensor, int] = {}
        earliest: dict[Node, int] = {}
        turns: dict[Node, tuple[float, int]] = {}
        for node in self.graph.nodes:
            earliest[node] = max((available.get(tensor, 0) for tensor in self.reads[node]), default=0)
            if node in self.untraced:
                turns[node] = earliest[node], _LEAVES
            elif node in self.early.awaited or node.graphs or node.kind in _MEASURES_ITS_OUTPUT:
                turns[node] = earliest[node], _ASKS
            available |= dict.fromkeys(node.outputs, earliest[node] + (node in turns))
        for tensor in self.size_sources(self.graph.nodes):
            if tensor.producer in earliest:  # a size rides along with the first cut that can fetch it
                turns.setdefault(tensor.producer, (earliest[tensor.producer], _WORKS))
        for node in reversed(self.graph.nodes):
            before = turns.setdefault(node, (math.inf, _WORKS))[0], _WORKS
            for tensor in self.reads[node]:
                if tensor.producer in earliest:
                    turns[tensor.producer] = min(turns.get(tensor.producer, before), before)
        return turns
