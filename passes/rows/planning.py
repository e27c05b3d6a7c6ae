"""Turns a batch's live rows into a plan that many other batches share."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import flops, is_projection, is_static, sizes
from . import masks
from .cropping import Crops, find_attentions
from .formulas import Formulas, Value
from .liveness import Liveness
from .rowwise import LOSSES, row_count, row_operands, rows_of

# Each set's bucket multiplies the number of executables.
_MAX_SETS = 3
# The most that one step between buckets may add to the remaining work.
_BUCKET_SHARE = 0.2
_MAX_BUCKETS = 16
_MIN_SAVED_SHARE = 0.05  # less than the last of twelve layers, which a first-token head leaves dead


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
    rows: Value
    row_flops: int
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]


class RowPlanner:
    """Plans for the batches of one static model.

    A plan depends on its batch alone, never on earlier ones, so that a resumed run repeats the same rounding.

    Attributes:
        questions: The tensors whose values `plan` needs. They follow from the model's inputs alone.
    """

    def __init__(self, model: Model, min_saved_flops: float = 0) -> None:
        self._do = Formulas()
        liveness = Liveness(model, self._do)
        self._flops = sum(flops(node) for node in model.graph.nodes if is_static(node))
        self._min_saved = max(min_saved_flops, _MIN_SAVED_SHARE * self._flops)
        self._candidates = [
            self._candidate(node, liveness)
            for node in model.graph.nodes
            if rows_of(node) in liveness.live and row_operands(node)
        ]
        self._attentions = list(find_attentions(model, liveness))
        self.questions = list(self._do.questions)

    def _candidate(self, node: Node, liveness: Liveness) -> _Candidate:
        tensors = node.inputs[:1] if node.kind in LOSSES else [tensor for tensor in node.outputs if tensor.name]
        rows = [self._do(_live_rows, liveness.of(tensor), sizes(tensor)[:-1]) for tensor in tensors]
        return _Candidate(
            node.outputs[0].name,
            functools.reduce(functools.partial(self._do, masks.union), rows),
            flops(node) // row_count(tensors[0]) if is_projection(node) else 0,
            tuple(node.inputs[k] for k in row_operands(node) if row_count(node.inputs[k]) == row_count(tensors[0])),
            tuple(node.outputs),
        )

    def plan(self, answers: Mapping[Tensor, np.ndarray]) -> tuple[Plan, dict[str, np.ndarray]] | None:
        """The plan for a batch and the inputs that it adds, or None if packing would not pay."""
        look_up = self._do.evaluate(answers)
        rows = [look_up(candidate.rows) for candidate in self._candidates]
        groups = self._group(rows)
        remaining = self._flops - sum(int((~live).sum()) * cost for live, cost in groups)
        sized = [(live, cost, _capacity(live, remaining / cost)) for live, cost in groups]
        sized = [(live, cost, capacity) for live, cost, capacity in sized if capacity < len(live)]
        if sum((len(live) - capacity) * cost for live, cost, capacity in sized) <= self._min_saved:
            return None
        sets = tuple(RowSet(len(live), capacity) for live, _, capacity in sized)
        feed: dict[str, np.ndarray] = {}
        for index, (live, _, capacity) in enumerate(sized):
            feed.update(zip(input_names(index), _indices(live, capacity)))
        assigned = self._assign(rows, _smallest_cover([live for live, _, _ in sized]))
        packed = {name for name, _ in assigned}
        crops = tuple(
            (attention.nodes, lengths)
            for attention in self._attentions
            if attention.readers <= packed
            and (lengths := tuple(look_up(attention.lengths).tolist())) != attention.shape
        )
        return Plan(sets, assigned, crops), feed

    def _group(self, rows: list[np.ndarray]) -> list[tuple[np.ndarray, int]]:
        """The distinct sets of rows that projections need, each with the work for one of its rows."""
        costs: dict[int, int] = defaultdict(int)
        for candidate, live in zip(self._candidates, rows):
            costs[id(live)] += candidate.row_flops
        distinct = {id(live): live for live in rows}
        groups = [(distinct[key], cost) for key, cost in costs.items() if cost and not distinct[key].all()]
        groups.sort(key=lambda group: -group[1])
        while len(groups) > _MAX_SETS:
            live, cost = groups.pop()
            alike = [k for k, (other, _) in enumerate(groups) if len(other) == len(live)]
            if alike:
                nearest = min(alike, key=lambda k: np.sum(groups[k][0] != live))
                groups[nearest] = groups[nearest][0] | live, groups[nearest][1] + cost
        return groups

    def _assign(self, rows: list[np.ndarray], cover: Callable[[np.ndarray], int | None]) -> tuple[tuple[str, int], ...]:
        """Packs the projections, and then whatever reads a packed tensor, which spares unpacking it."""
        packed: set[Tensor] = set()
        assigned = []
        for candidate, live in zip(self._candidates, rows):
            if (candidate.row_flops or not packed.isdisjoint(candidate.reads)) and (index := cover(live)) is not None:
                assigned.append((candidate.name, index))
                packed.update(candidate.writes)
        return tuple(assigned)


def _live_rows(live: np.ndarray, leading: masks.Dims) -> np.ndarray:
    return np.broadcast_to(live.any(-1), leading).ravel()


def _capacity(live: np.ndarray, rows_like_all_work: float) -> int:
    count = max(int(live.sum()), 1)
    step = 1 << (max(int(_BUCKET_SHARE * rows_like_all_work), len(live) // _MAX_BUCKETS, 1).bit_length() - 1)
    return min(-(-count // step) * step, 1 << (count - 1).bit_length())


def _indices(live: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Spare slots and dead rows repeat a live row. Zeros could make a NaN, which a zero weight would not remove."""
    found = np.flatnonzero(live) if live.any() else np.zeros(1, int)
    rows = np.full(capacity, found[0], np.int32)
    rows[: len(found)] = found
    slots = np.zeros(len(live), np.int32)
    slots[found] = np.arange(len(found))
    return rows, slots


def _smallest_cover(sets: list[np.ndarray]) -> Callable[[np.ndarray], int | None]:
    by_size = sorted(range(len(sets)), key=lambda index: sets[index].sum())
    found: dict[int, int | None] = {}

    def cover(live: np.ndarray) -> int | None:
        if id(live) not in found:
            covers = (k for k in by_size if len(sets[k]) == len(live) and not (live & ~sets[k]).any())
            found[id(live)] = next(covers, None)
        return found[id(live)]

    return cover
