"""What one batch needs, and the arrays that tell a packed graph where its rows lie. This runs for every call."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .plan import FEED, Bins

if TYPE_CHECKING:
    from .planning import RowPlanner

# How much the longest of a batch's sequences varies, for each unit by which one of them does.
_SPREAD_OF_LONGEST = 0.55
_SLOTS_FOR_A_ROW = 1.05


class Need:
    """What `RowPlanner.measure` found.

    Args:
        rows: For each set, whether each of its rows is live.
        positions: For each length, whether each position of each example is.
        lengths: For each mask that lengths could replace, those lengths.
        guards: The live elements of the operands that need a guard.

    Attributes:
        sizes: The least capacities that serve the batch.
    """

    def __init__(
        self,
        planner: RowPlanner,
        rows: Sequence[np.ndarray],
        positions: Sequence[np.ndarray],
        lengths: Sequence[np.ndarray],
        guards: Sequence[np.ndarray],
    ) -> None:
        self._planner = planner
        self._guards = guards
        self._rows = rows
        self._lengths = lengths
        self._found = [live.nonzero()[0] for live in rows]
        self._ends = [live.shape[1] - live[:, ::-1].argmax(1) for live in positions]
        self._ends = [ends * live.any(1) for ends, live in zip(self._ends, positions)]
        self._counts: dict[int, np.ndarray] = {}
        self._starts: dict[int, list[int]] = {}
        sizes = [found.size or 1 for found in self._found]
        for number, bins in planner.bins.items():
            self._counts[number] = counts = rows[number].reshape(bins.examples, -1).sum(1, dtype=np.int32)
            self._starts[number], count = _fill(counts, bins)
            sizes.append(min(max(count, 1) * bins.width, rows[number].size))
        sizes += [int(ends.max()) or 1 for ends in self._ends]
        if lengths:
            sizes.append(int(any(each.min() < 0 for each in lengths)))
        self.sizes = tuple(sizes)

    def roomy(self, deviations: float) -> tuple[int, ...]:
        """Rounded capacities with room for other batches, judged by the spread among this one's examples."""
        examples = self._planner.examples
        spreads = [
            _spread(live.reshape(examples, -1).sum(1)) * math.sqrt(examples) if live.size % examples == 0 else 0
            for live in self._rows
        ]
        wanted = [size + deviations * spread for size, spread in zip(self.sizes, spreads)]
        # Bins have room to spare already, the more so the fewer they are.
        wanted += [wanted[number] * _SLOTS_FOR_A_ROW if deviations else 0 for number in self._counts]
        wanted += [ends.max() + deviations * _spread(ends) * _SPREAD_OF_LONGEST for ends in self._ends]
        return self._planner.rounded([max(size, math.ceil(each)) for size, each in zip(self.sizes, [*wanted, 0])])

    def feed(self, capacities: Sequence[int]) -> dict[str, np.ndarray]:
        """The inputs that the graph for these capacities adds."""
        layout = self._planner.layout(capacities)
        if layout is None or not layout[0].arrays:
            return {}
        plan, feed = layout
        arrays: list[np.ndarray] = []
        for kind, number in plan.arrays:
            if kind == "rows":  # and its slots, which follow
                each = plan.sets[number]
                arrays += self._indices(number, each.total, each.capacity, each.bins is not None)
            elif kind == "lengths":
                arrays.append(np.maximum(self._lengths[number], 1))
            elif kind == "live":
                arrays.append(self._guards[number].ravel())
        return {FEED: feed.joined(arrays)}

    def _indices(self, number: int, total: int, capacity: int, is_binned: bool) -> tuple[np.ndarray, np.ndarray]:
        """The row in each slot, and the slot of each row. One past the end stands for none."""
        found = self._found[number]
        places = np.arange(found.size)
        if is_binned:
            counts = self._counts[number]
            places += (self._starts[number] - counts.cumsum() + counts).repeat(counts)
        rows, slots = np.empty(capacity, np.int32), np.empty(total, np.int32)
        rows[:], slots[:] = total, capacity
        rows[places], slots[found] = found, places
        return rows, slots


def _fill(counts: np.ndarray, bins: Bins) -> tuple[list[int], int]:
    """The first slot of each example, and the number of bins. Each bin takes the longest that fits, until none does."""
    order = counts.argsort(kind="stable")
    waiting, sizes = order.tolist(), counts[order].tolist()
    absent = bisect.bisect_right(sizes, 0)
    starts, left, count, room = [0] * bins.examples, bins.examples, 0, 0
    while left > absent:
        if room < sizes[absent]:
            count, room = count + 1, bins.width
        at = left - 1 if sizes[-1] <= room else bisect.bisect_right(sizes, room) - 1
        starts[waiting[at]] = count * bins.width - room
        room, left = room - sizes[at], left - 1
        del waiting[at], sizes[at]
    return starts, count


def _spread(values: np.ndarray) -> float:
    """The standard deviation among the examples that are there at all."""
    present = values[values > 0]
    return float(present.std(ddof=1)) if present.size > 1 else 0.0
