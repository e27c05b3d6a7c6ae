"""Groups a model's rows into a few sets, and measures how much of each a batch needs."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import flops, is_projection, is_static, sizes
from . import masks
from .cropping import Attention, Crops, find_attentions
from .formulas import Formulas, Value
from .liveness import Liveness
from .rowwise import LOSSES, row_count, row_operands, rows_of

_STEPS_IN_A_DOUBLING = 16


@dataclass(frozen=True)
class RowSet:
    """Rows that are packed together: at most `capacity` out of `total`."""

    total: int
    capacity: int


@dataclass(frozen=True)
class Plan:
    """Which nodes run on which packed rows. A node is named by its first output."""

    sets: tuple[RowSet, ...]
    nodes: tuple[tuple[str, int], ...]
    crops: Crops


def input_names(index: int) -> tuple[str, str]:
    """The inputs of a packed graph for one set: the row in each slot, and the slot of each row."""
    return f"suture.rows{index}", f"suture.slots{index}"


@dataclass(frozen=True)
class _Candidate:
    name: str
    total: int
    rows: Value
    row_flops: int
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


@dataclass(frozen=True)
class Need:
    """What one batch needs. `sizes` are the least capacities that serve it."""

    planner: "RowPlanner"
    live: Sequence[np.ndarray]
    sizes: tuple[int, ...]

    def roomy(self, deviations: float) -> tuple[int, ...]:
        """Rounded capacities with room for other batches, judged by the spread among this one's examples."""
        examples = self.planner.examples
        spreads = [
            live.reshape(examples, -1).sum(1).std() * math.sqrt(examples) if len(live) % examples == 0 else 0
            for live in self.live
        ]
        longest = max(spreads, default=0) / math.sqrt(examples)
        spreads += [longest / 2 * (size > 1) for size in self.sizes[len(spreads) :]]
        return self.planner.rounded([math.ceil(size + deviations * each) for size, each in zip(self.sizes, spreads)])

    def feed(self, capacities: Sequence[int]) -> dict[str, np.ndarray]:
        """The inputs that the packed graph for these capacities adds."""
        packed = [(live, capacity) for live, capacity in zip(self.live, capacities) if capacity < len(live)]
        return {name: x for k, each in enumerate(packed) for name, x in zip(input_names(k), _indices(*each))}


class RowPlanner:
    """What can shrink in one static model. That follows from the model alone, so a resumed run packs alike.

    Attributes:
        questions: The tensors whose values `measure` needs. They follow from the model's inputs alone.
        limits: The full size of each set of rows, and then of the queries and keys of each kind of attention.
    """

    def __init__(self, model: Model) -> None:
        self._do = Formulas()
        liveness = Liveness(model, self._do)
        self._flops = sum(flops(node) for node in model.graph.nodes if is_static(node))
        self.examples = next((sizes(t)[0] for t in model.required_inputs if t.dims), 1) or 1
        self._candidates = [
            self._candidate(node, liveness)
            for node in model.graph.nodes
            if rows_of(node) in liveness.live and row_operands(node)
        ]
        self._sets: dict[Hashable, list[_Candidate]] = {}
        for each in self._candidates:
            if each.row_flops and not (isinstance(each.rows, np.ndarray) and each.rows.all()):
                self._sets.setdefault(self._kind(each), []).append(each)
        self._members = [[each for each in self._candidates if self._kind(each) == kind] for kind in self._sets]
        self._attentions: dict[Hashable, list[Attention]] = {}
        kinds = {each.name: self._kind(each) for each in self._candidates}
        for attention in find_attentions(model, liveness):
            readers = frozenset(kinds.get(name) for name in attention.readers)
            if readers <= self._sets.keys():
                self._attentions.setdefault((attention.shape, readers), []).append(attention)
        lengths = (size for alike in self._attentions.values() for size in alike[0].shape)
        self.limits = (*(members[0].total for members in self._members), *lengths)
        self.questions = list(self._do.questions)

    def _kind(self, candidate: _Candidate) -> Hashable:
        rows = candidate.rows
        return candidate.total, rows.tobytes() if isinstance(rows, np.ndarray) else rows.questions

    def _candidate(self, node: Node, liveness: Liveness) -> _Candidate:
        tensors = node.inputs[:1] if node.kind in LOSSES else [tensor for tensor in node.outputs if tensor.name]
        rows = [self._do(_live_rows, liveness.of(tensor), sizes(tensor)[:-1]) for tensor in tensors]
        return _Candidate(
            node.outputs[0].name,
            row_count(tensors[0]),
            functools.reduce(functools.partial(self._do, masks.union), rows),
            flops(node) // row_count(tensors[0]) if is_projection(node) else 0,
            tuple(node.inputs[k] for k in row_operands(node) if row_count(node.inputs[k]) == row_count(tensors[0])),
            tuple(node.outputs),
        )

    def measure(self, answers: Mapping[Tensor, np.ndarray]) -> Need:
        look_up = self._do.evaluate(answers)
        live = [np.any([look_up(each.rows) for each in members], 0) for members in self._members]
        lengths = [np.max([look_up(each.lengths) for each in alike], 0) for alike in self._attentions.values()]
        return Need(self, live, (*(max(int(x.sum()), 1) for x in live), *(int(n) for pair in lengths for n in pair)))

    def rounded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The next sizes that suit the hardware."""
        steps = (max((1 << size.bit_length()) // (2 * _STEPS_IN_A_DOUBLING), 8 if size > 8 else 1) for size in sizes)
        return tuple(min(-(-size // step) * step, limit) for size, step, limit in zip(sizes, steps, self.limits))

    def flops(self, capacities: Sequence[int]) -> int:
        """The forward arithmetic that is left."""
        costs = (sum(each.row_flops for each in projections) for projections in self._sets.values())
        return self._flops - sum(cost * (limit - size) for cost, limit, size in zip(costs, self.limits, capacities))

    def plan(self, capacities: Sequence[int]) -> Plan | None:
        """Packs the projections, and then whatever reads a packed tensor, which spares unpacking it."""
        chosen = [each for each in zip(self._sets, self.limits, capacities) if each[2] < each[1]]
        indices = {kind: index for index, (kind, _, _) in enumerate(chosen)}
        packed: set[Tensor] = set()
        assigned = {}
        for each in self._candidates:
            if (each.row_flops or not packed.isdisjoint(each.reads)) and self._kind(each) in indices:
                assigned[each.name] = indices[self._kind(each)]
                packed.update(each.writes)
        lengths = capacities[len(self._sets) :]
        crops = tuple(
            (attention.nodes, kept)
            for alike, kept in zip(self._attentions.values(), zip(lengths[::2], lengths[1::2]))
            for attention in alike
            if attention.readers <= assigned.keys() and kept != attention.shape
        )
        sets = tuple(RowSet(total, capacity) for _, total, capacity in chosen)
        return Plan(sets, tuple(assigned.items()), crops) if sets else None


def _live_rows(live: np.ndarray, leading: masks.Dims) -> np.ndarray:
    return np.broadcast_to(live.any(-1), leading).ravel()


def _indices(live: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Spare slots and dead rows repeat a live row. Zeros could make a NaN, which a zero weight would not remove."""
    found = np.flatnonzero(live) if live.any() else np.zeros(1, int)
    rows = np.full(capacity, found[0], np.int32)
    rows[: len(found)] = found
    slots = np.zeros(len(live), np.int32)
    slots[found] = np.arange(len(found))
    return rows, slots
