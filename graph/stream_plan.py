"""A stream plan, as nodes' metadata records it.

A plan is a sequence of phases. Within a phase each stream runs its nodes in order and reads nothing from another
stream. A side stream waits once, for the start of the phase, and is waited for once, at its end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .errors import ModelError
from .ir import Graph, Node, Tensor

STREAM = "suture.stream"
PHASE = "suture.phase"
MAX_STREAMS = 32


@dataclass
class Phase:
    """Nodes that may overlap.

    Attributes:
        before: Nodes with no place in the plan, which run before the streams fork.
        lanes: The nodes of each stream.
    """

    before: list[Node] = field(default_factory=list)
    lanes: dict[int, list[Node]] = field(default_factory=dict)


def stream_of(node: Node) -> int | None:
    stream = _number(node, STREAM)
    if stream is not None and stream >= MAX_STREAMS:
        raise ModelError(f"{node.label} is on stream {stream}; streams go from 0 to {MAX_STREAMS - 1}")
    return stream


def phases(nodes: Iterable[Node]) -> list[Phase]:
    """Groups sorted nodes into phases that order every dependency, whatever later passes did to the plan."""
    result = [Phase()]
    written: dict[Tensor, int] = {}  # on which stream, in the last phase
    label = None
    for node in nodes:
        stream, planned = stream_of(node), _number(node, PHASE)
        sources = {written[tensor] for tensor in node.reads() if tensor in written}
        if stream is None and not sources:
            result[-1].before.append(node)
            continue
        if stream is None:
            stream = min(sources) if len(sources) == 1 else 0
        if sources - {stream} or (planned not in (None, label) and result[-1].lanes):
            result.append(Phase())
            written = {}
        label = label if planned is None else planned
        result[-1].lanes.setdefault(stream, []).append(node)
        written.update((tensor, stream) for tensor in node.outputs)
    return result


def check_plan(graph: Graph) -> None:
    """Refuses recorded streams and phases that could not be followed safely."""
    places: dict[Tensor, tuple[Node, int, int]] = {}
    for node in graph.nodes:
        stream, phase = stream_of(node), _number(node, PHASE)
        check_subgraphs(node, stream or 0)
        if stream is None or phase is None:
            continue
        for producer, its_stream, its_phase in (places[tensor] for tensor in node.reads() if tensor in places):
            if its_phase > phase or (its_phase == phase and its_stream != stream):
                raise ModelError(
                    f"the stream plan could {'deadlock' if its_phase > phase else 'race'}: {node.label} (stream "
                    f"{stream}, phase {phase}) reads from {producer.label} (stream {its_stream}, phase {its_phase}). "
                    "Run assign-streams again, with pins for the nodes that you moved."
                )
        places.update((tensor, (node, stream, phase)) for tensor in node.outputs)


def check_subgraphs(node: Node, stream: int) -> None:
    for inner in nested_nodes(node):
        if (found := stream_of(inner)) not in (None, stream):
            raise ModelError(
                f"{inner.label} is on stream {found}, but it runs inside {node.label}, which is on stream {stream}"
            )


def nested_nodes(node: Node) -> list[Node]:
    return [inner for graph in node.graphs for inner in graph.all_nodes()]


def _number(node: Node, key: str) -> int | None:
    text = node.metadata.get(key)
    if text is not None and not (text.isdecimal() and len(text) < 10):
        raise ModelError(f"{node.label} has {key}={text!r}; expected a number from 0 up")
    return None if text is None else int(text)
