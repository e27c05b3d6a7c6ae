"""Puts independent branches on different streams."""

from dataclasses import dataclass

from ..graph import Model
from ..graph.order import dependencies
from .base import Pass

STREAM = "suture.stream"


@dataclass
class AssignStreams(Pass):
    """Stores a stream for each node in its metadata, under `suture.stream`."""

    max_streams: int = 4

    def apply(self, model: Model) -> None:
        edges = dependencies(model.graph)
        streams: list[int] = []
        tails = [-1] * self.max_streams
        for position, node in enumerate(model.graph.nodes):
            continued = [streams[earlier] for earlier in edges.pred[position] if tails[streams[earlier]] == earlier]
            streams.append(min(continued) if continued else tails.index(min(tails)))
            tails[streams[-1]] = position
            node.metadata[STREAM] = str(streams[-1])
        model.header.ir_version = max(model.header.ir_version, 10)
