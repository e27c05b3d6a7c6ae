"""How long nodes take on an H100, alone and beside each other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ...graph import Graph, Node, Tensor, traits
from ..gpu.speeds import H100, Launch

# These three follow from timing Inception blocks with and without a plan, at batches of 1 and 32.
WAIT_SECONDS = 5e-6  # of the card and of the host, for a fork and for each of its lanes
_CONVOLUTION_HOST_SECONDS = 26e-6  # no CUDA graph captures cuDNN's convolutions, so the host launches each
_CONVOLUTION_OCCUPANCY = 0.85  # other kernels are taken to fill the card

_ASSUMED_SIZE = 64  # of an axis that is not known before the run
_ASSUMED_TRIPS = 8


@dataclass(frozen=True)
class Cost:
    """Seconds alone on the card, of the whole card's capacity, and of the host. Overlap can win `alone - busy`."""

    alone: float = 0.0
    busy: float = 0.0
    host: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.alone + other.alone, self.busy + other.busy, self.host + other.host)

    @property
    def seconds(self) -> float:
        """The host launches while the card works, so the slower of the two decides."""
        return max(self.alone, self.host)


def total(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def is_kernel(node: Node) -> bool:
    """Whether it gets a kernel of its own. The rest is fused into one, so a fork would only add launches."""
    return traits.traits_of(node).cost >= traits.Cost.KERNEL


def is_view(node: Node) -> bool:
    return traits.traits_of(node).cost is traits.Cost.FREE


def cost_of(node: Node, precision: str = "float32") -> Cost:
    if is_view(node) or node.kind in traits.READS_ONLY_THE_SHAPE:
        return Cost()
    if not is_kernel(node):
        return copying(node.outputs)
    if node.graphs:
        longest = max((_cost_of_graph(graph, precision) for graph in node.graphs), key=lambda cost: cost.alone)
        return total([longest] * (1 if node.kind == "If" else _ASSUMED_TRIPS))
    kind = "convolution" if traits.is_convolution(node) else "product" if traits.is_heavy(node) else "elementwise"
    dtype = "" if kind == "elementwise" else _multiplied(node.inputs[0], precision)
    launch = Launch(kind, _bytes([*node.inputs, *node.outputs]), traits.flops(node, _sizes), dtype)
    alone, busy = H100.seconds(launch), H100.busy_seconds(launch)
    if kind == "convolution":
        return Cost(alone, busy * _CONVOLUTION_OCCUPANCY, _CONVOLUTION_HOST_SECONDS)
    return Cost(alone, busy)


def copying(tensors: Iterable[Tensor]) -> Cost:
    """Of one pass over memory, as part of another kernel."""
    seconds = H100.busy_seconds(Launch("elementwise", _bytes(tensors)))
    return Cost(seconds, seconds)


def _cost_of_graph(graph: Graph, precision: str) -> Cost:
    return total(cost_of(node, precision) for node in graph.nodes)


def _multiplied(tensor: Tensor, precision: str) -> str:
    return {1: "s8", 2: "bf16"}.get(_item_size(tensor), "tf32" if precision == "tf32" else "f32")


def _sizes(tensor: Tensor) -> list[int]:
    dims = (None, None) if tensor.dims is None else tensor.dims or (1,)
    return [size if isinstance(size, int) else _ASSUMED_SIZE for size in dims]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(_sizes(tensor)) * _item_size(tensor) for tensor in tensors if tensor.name)


def _item_size(tensor: Tensor) -> int:
    return 4 if tensor.dtype is None else tensor.dtype.itemsize
