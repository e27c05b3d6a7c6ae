"""How long nodes take on an H100, estimated from its data sheet. The figures have not been calibrated on a card."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor, traits
from ...graph.traits import READS_ONLY_THE_SHAPE, flops

BYTES_PER_SECOND = 3e12
FLOPS = {4: 5e13, 2: 6e14}  # by the size of an element
MULTIPROCESSORS = 132
LAUNCH_SECONDS = 3e-6
WAIT_SECONDS = 3e-6

_TILE = 128 * 128  # the outputs of a product that one multiprocessor computes
_MAX_OCCUPANCY = 0.85  # even a large kernel leaves cores idle as it starts and drains
_ASSUMED_SIZE = 64  # of an axis that is not known before the run
_ASSUMED_TRIPS = 8


@dataclass(frozen=True)
class Cost:
    """Seconds alone on the card, and seconds of the whole card's capacity. The difference is what overlap can win."""

    alone: float = 0.0
    busy: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.alone + other.alone, self.busy + other.busy)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def is_kernel(node: Node) -> bool:
    """Whether it gets a kernel of its own. The rest is fused into one, so a fork would only add launches."""
    return traits.traits_of(node).cost >= traits.Cost.KERNEL


def is_view(node: Node) -> bool:
    return traits.traits_of(node).cost is traits.Cost.FREE


def cost_of(node: Node) -> Cost:
    if is_view(node) or node.kind in READS_ONLY_THE_SHAPE:
        return Cost()
    if not is_kernel(node):
        return Cost(*[memory_seconds(node.outputs)] * 2)
    if node.graphs:
        longest = max(map(_cost_of_graph, node.graphs), key=lambda cost: cost.alone)
        return total([longest] * (1 if node.kind == "If" else _ASSUMED_TRIPS)) + Cost(LAUNCH_SECONDS)
    arithmetic = flops(node, _sizes) / FLOPS.get(_item_size(node.outputs[0]), FLOPS[4])
    busy = max(arithmetic, memory_seconds([*node.inputs, *node.outputs]))
    occupancy = min(max(_size(node.outputs[0]) / _TILE / MULTIPROCESSORS, 0.25), _MAX_OCCUPANCY)
    return Cost(LAUNCH_SECONDS + busy / occupancy, busy)


def memory_seconds(tensors: Iterable[Tensor]) -> float:
    return sum(_size(tensor) * _item_size(tensor) for tensor in tensors if tensor.name) / BYTES_PER_SECOND


def _cost_of_graph(graph: Graph) -> Cost:
    return total(map(cost_of, graph.nodes))


def _sizes(tensor: Tensor) -> list[int]:
    dims = (None, None) if tensor.dims is None else tensor.dims or (1,)
    return [size if isinstance(size, int) else _ASSUMED_SIZE for size in dims]


def _size(tensor: Tensor) -> int:
    return math.prod(_sizes(tensor))


def _item_size(tensor: Tensor) -> int:
    return 4 if tensor.dtype is None else tensor.dtype.itemsize
