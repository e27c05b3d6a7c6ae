"""Arranges tasks into phases, the critical path first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import networkx as nx

from ...graph import Graph, Node
from .costs import WAIT_SECONDS, Cost, copying, total
from .tasks import task_graph

# A smaller gain is within the cost model's error, and streams take memory and keep XLA from merging products.
_MIN_GAIN = 1.08


@dataclass
class Lane:
    """Nodes that run one after another, by their positions in the graph."""

    positions: list[int] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    pin: int | None = None
    urgency: float = 0.0

    def extend(self, other: "Lane") -> None:
        self.positions += other.positions
        self.cost += other.cost
        self.pin = other.pin if self.pin is None else self.pin
        self.urgency = max(self.urgency, other.urgency)


@dataclass
class PlannedPhase:
    lanes: dict[int, Lane]
    cost: Cost


def serial_and_planned_seconds(plan: Iterable[PlannedPhase]) -> tuple[float, float]:
    costs = [(total(lane.cost for lane in phase.lanes.values()), phase.cost) for phase in plan]
    return total(serial for serial, _ in costs).seconds, total(planned for _, planned in costs).seconds


class Planner:
    """Takes the chains of tasks that are ready, and forks them over as many streams as pays."""

    def __init__(self, graph: Graph, max_streams: int, pins: Mapping[Node, int], precision: str = "float32") -> None:
        self._graph = graph
        self._max_streams = max_streams
        self._has_pins = bool(pins)
        self._preamble, self._tasks = task_graph(graph, pins, precision)
        self._outputs = set(graph.outputs)
        self._reads = Counter(tensor for node in graph.nodes for tensor in node.reads())
        self._waiting = dict(self._tasks.in_degree)
        self._lanes: dict[int, Lane] = {}
        for name in reversed(list(nx.topological_sort(self._tasks))):
            task = self._tasks.nodes[name]
            rest = max((self._lanes[later].urgency for later in self._tasks.succ[name]), default=0.0)
            self._lanes[name] = Lane(task["positions"], task["cost"], task["pin"], task["cost"].alone + rest)

    def plan(self) -> list[PlannedPhase]:
        """The phases. Those that use stream 0 alone are joined, and all are where the whole would gain too little."""
        plan = [PlannedPhase({0: Lane(list(self._preamble))}, Cost())]
        for phase in self._phases():
            if set(phase.lanes) == set(plan[-1].lanes) == {0}:
                plan[-1].lanes[0].extend(phase.lanes[0])
                plan[-1].cost += phase.cost
            else:
                plan.append(phase)
        serial, planned = serial_and_planned_seconds(plan)
        if serial < _MIN_GAIN * planned and not self._has_pins:
            cost = total(lane.cost for lane in self._lanes.values())
            return [PlannedPhase({0: Lane(list(range(len(self._graph.nodes))), cost)}, cost)]
        return plan if plan[0].lanes[0].positions else plan[1:]

    def _phases(self) -> Iterator[PlannedPhase]:
        ready = [name for name, count in self._waiting.items() if not count]
        while ready:
            cheap = [name for name in ready if not self._is_work(name)]
            # Cheap tasks go first and alone, since more work may be ready to fork behind them.
            chains = [[name] for name in cheap] or [self._chain(name) for name in ready]
            done = [name for chain in chains for name in chain]
            lanes = sorted(map(self._joined, chains), key=lambda lane: -lane.urgency)
            widths = range(1, 2 if cheap else min(self._max_streams, len(lanes)) + 1)
            yield min((self._spread(lanes, width) for width in widths), key=lambda phase: phase.cost.seconds)
            finished = set(done)
            ready = [name for name in (*ready, *self._release(done)) if name not in finished]

    def _chain(self, first: int) -> list[int]:
        """The tasks that follow from `first` alone, up to the next fork or join."""
        chain: list[int] = []
        pin, frontier = self._lanes[first].pin, [first]
        arrived: Counter[int] = Counter()
        while frontier:
            name = next((name for name in frontier if not self._is_work(name)), frontier[0])
            is_fork = self._is_work(name) and len(frontier) > 1
            if is_fork or (pin is not None and self._lanes[name].pin not in (None, pin)):
                break
            pin = self._lanes[name].pin if pin is None else pin
            frontier.remove(name)
            chain.append(name)
            arrived.update(iter(self._tasks.succ[name]))
            frontier += [later for later in self._tasks.succ[name] if arrived[later] == self._waiting[later]]
        return chain

    def _spread(self, chains: list[Lane], width: int) -> PlannedPhase:
        """The chains on their pinned streams, or else on the least loaded of `width`, the most urgent on stream 0."""
        streams = sorted({0, *(chain.pin for chain in chains if chain.pin is not None)})
        streams += [stream for stream in range(width) if stream not in streams][: max(width - len(streams), 0)]
        lanes = {stream: Lane() for stream in streams}
        for chain in sorted(chains, key=lambda chain: chain.pin is None):
            emptiest = min(lanes, key=lambda stream: lanes[stream].cost.alone)
            lanes[emptiest if chain.pin is None else chain.pin].extend(chain)
        lanes = {stream: lane for stream, lane in sorted(lanes.items()) if lane.positions}
        if set(lanes) == {0}:
            return PlannedPhase(lanes, lanes[0].cost)
        costs = [lane.cost + self._packing(lane) for lane in lanes.values()]
        whole, waits = total(costs), WAIT_SECONDS * (1 + len(lanes))
        # What one lane leaves idle is used only while another has work, so more lanes fill more of it.
        overlapped = max(whole.busy + (whole.alone - whole.busy) / len(lanes), *(cost.alone for cost in costs))
        return PlannedPhase(lanes, Cost(overlapped + waits, whole.busy, whole.host + waits))

    def _packing(self, lane: Lane) -> Cost:
        """A lane with several results copies them into one array."""
        nodes = [self._graph.nodes[position] for position in lane.positions]
        inside = Counter(tensor for node in nodes for tensor in node.reads())
        results = [t for node in nodes for t in node.outputs if t in self._outputs or self._reads[t] > inside[t]]
        return copying(2 * results) if len(results) > 1 else Cost()

    def _release(self, done: Iterable[int]) -> Iterator[int]:
        for name in done:
            for later in self._tasks.succ[name]:
                self._waiting[later] -= 1
                if not self._waiting[later]:
                    yield later

    def _joined(self, chain: list[int]) -> Lane:
        lane = Lane()
        for name in chain:
            lane.extend(self._lanes[name])
        return lane

    def _is_work(self, name: int) -> bool:
        return self._tasks.nodes[name]["is_work"]
