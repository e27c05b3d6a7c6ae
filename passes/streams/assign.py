"""Puts independent branches on different streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...graph import Graph, Model, Node, infer_types
from ...graph.errors import OptionError, suggestion
from ...graph.parameters.selection import named_by
from ...graph.stream_plan import MAX_STREAMS, PHASE, STREAM, check_plan, nested_nodes, stream_of
from ..pipeline.base import Pass
from .planner import PlannedPhase, Planner, serial_and_planned_seconds

PINNED = "suture.pinned"
PLAN = "suture.plan"
FORK = "suture.fork"


@dataclass
class AssignStreams(Pass):
    """Stores a stream for each node in its metadata, under `suture.stream`, and sorts the nodes into phases.

    Branches get side streams where a cost model says that the overlap wins more than the waits cost. The first node
    carries the predicted gain of the whole plan, and the first of each fork that of the fork.

    Args:
        max_streams: The most streams in use at once, the main one included.
        pin: Streams for nodes, by name or glob: `{"head/*": 1}`, or as text `pin=[head/*:1]`. A node that was given a
            `suture.stream` by hand is pinned too.

    Example:
        AssignStreams(max_streams=4, pin={"aux_head/*": 3})
    """

    max_streams: int = 4
    pin: Sequence[str] | Mapping[str, int] = ()

    def __post_init__(self) -> None:
        if type(self.max_streams) is not int or not 1 <= self.max_streams <= MAX_STREAMS:
            raise OptionError(f"max_streams must be from 1 to {MAX_STREAMS}; found {self.max_streams!r}")
        if isinstance(self.pin, Mapping):
            self.pin = [f"{pattern}:{stream}" for pattern, stream in self.pin.items()]
        self.pin = (self.pin,) if isinstance(self.pin, str) else tuple(self.pin)
        for entry in self.pin:
            if not str(entry).rpartition(":")[2].isdecimal() or ":" not in entry:
                raise OptionError(f"a pin is a node's name and a stream from 0 up, such as 'head:1'; found {entry!r}")

    def apply(self, model: Model) -> None:
        infer_types(model)
        pins = self._pins(model.graph)
        for node in model.graph.all_nodes():
            node.metadata = {k: v for k, v in node.metadata.items() if k not in (STREAM, PHASE, PLAN, FORK)}
        record_plan(model, Planner(model.graph, self.max_streams, pins).plan())
        for node in pins:
            node.metadata[PINNED] = "true"

    def _pins(self, graph: Graph) -> dict[Node, int]:
        """The pinned nodes of the main graph. A pin inside a subgraph pins the node that runs it."""
        owners = {inner: node for node in graph.nodes for inner in (node, *nested_nodes(node))}
        named = [(node, int(stream)) for entry in self.pin for node, stream in _matches(entry, list(owners))]
        overridden = {owners[node] for node, _ in named}
        by_hand = [
            (node, stream)
            for node, owner in owners.items()
            if (stream := stream_of(node)) is not None
            and (PHASE not in owner.metadata or PINNED in node.metadata)
            and owner not in overridden
        ]
        pins: dict[Node, int] = {}
        for node, stream in (*by_hand, *named):
            if stream >= self.max_streams:
                raise OptionError(f"{node.label} is pinned to stream {stream}, but max_streams is {self.max_streams}")
            owner = owners[node]
            if pins.setdefault(owner, stream) != stream:
                reason = ", and a subgraph runs on its node's stream" if owner.graphs else ""
                raise OptionError(f"{owner.label} is pinned to both stream {pins[owner]} and stream {stream}{reason}")
        return pins


def _matches(entry: str, nodes: list[Node]) -> list[tuple[Node, str]]:
    """The nodes that a pin names, each with its stream. A node also answers to the names of its outputs."""
    pattern, _, stream = entry.rpartition(":")
    names = {node: [name for name in (node.name, *(t.name for t in node.outputs)) if name] for node in nodes}
    known = {name: None for node in nodes for name in names[node]}
    if not (matched := set(named_by(pattern, known))):
        raise OptionError(f"there is no node {pattern!r} to pin.{suggestion(pattern, known)}")
    return [(node, stream) for node in nodes if not matched.isdisjoint(names[node])]


def record_plan(model: Model, plan: list[PlannedPhase]) -> None:
    graph = model.graph
    nodes, graph.nodes = graph.nodes, []
    for number, phase in enumerate(plan):
        first = len(graph.nodes)
        for stream, lane in phase.lanes.items():
            for node in (nodes[position] for position in sorted(lane.positions)):
                graph.nodes.append(node)
                node.metadata[PHASE] = str(number)
                for member in (node, *nested_nodes(node)):
                    member.metadata[STREAM] = str(stream)
        if set(phase.lanes) != {0}:
            graph.nodes[first].metadata[FORK] = _summary([phase])
    if graph.nodes:
        graph.nodes[0].metadata[PLAN] = _summary(plan)
    check_plan(graph)
    model.header.ir_version = max(model.header.ir_version, 10)  # the first to give nodes metadata


def _summary(plan: list[PlannedPhase]) -> str:
    streams = len({stream for phase in plan for stream in phase.lanes})
    waits = sum(2 * len(set(phase.lanes) - {0}) for phase in plan)
    serial, planned = serial_and_planned_seconds(plan)
    gain = f"{serial / planned if planned else 1:.2f}x ({serial * 1e6:.0f} us to {planned * 1e6:.0f} us)"
    return f"{streams} stream{'s' * (streams > 1)}, {waits} waits, predicted gain {gain}"
