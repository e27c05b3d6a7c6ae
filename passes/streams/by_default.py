"""The stream plan that a GPU gets unasked."""

from dataclasses import dataclass

from ...graph import Graph, Model, Tensor, infer_types
from ...graph.stream_plan import STREAM
from ...graph.traits import is_convolution
from ..gradients.backward import ORIGIN
from ..pipeline.base import Pass
from ..training.recompute import REPEATS
from .assign import AssignStreams, record_plan
from .planner import Planner

# The least share of a network's convolutions that lie beside its longest chain of them.
_MIN_SIDE_SHARE = 0.2


@dataclass
class AssignStreamsIfWide(Pass, named=False):
    """Plans a convolutional network with parallel branches, the one kind of model that streams were measured to help.

    Any other graph stays as it is, and so does one that has a plan, or that recomputes to save the memory that streams
    would spend. It needs static shapes.
    """

    name = "assign-streams"

    precision: str = "float32"

    def apply(self, model: Model) -> None:
        graph = model.graph
        if not _is_wide(graph) or any(STREAM in node.metadata or REPEATS in node.metadata for node in graph.nodes):
            return
        infer_types(model)
        plan = Planner(graph, AssignStreams.max_streams, {}, self.precision).plan()
        if any(len(phase.lanes) > 1 for phase in plan):
            record_plan(model, plan)


def _is_wide(graph: Graph) -> bool:
    forward = [node for node in graph.nodes if ORIGIN not in node.metadata]
    convolutions = set(filter(is_convolution, forward))
    depths: dict[Tensor, int] = {}
    for node in forward if len(convolutions) > 1 else ():
        depth = max((depths.get(tensor, 0) for tensor in node.reads()), default=0) + (node in convolutions)
        depths.update(dict.fromkeys(node.outputs, depth))
    return bool(depths) and max(depths.values()) <= (1 - _MIN_SIDE_SHARE) * len(convolutions)
