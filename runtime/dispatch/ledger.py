"""The cost model: whether a further executable would save more time than its compile takes."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# How far an executable reaches along each dimension that may vary, or how far a call needs it to.
Sizes = tuple[int, ...]
# The seconds that one call takes in an executable of these sizes.
Cost = Callable[[Sizes], float]

# A model that has been called a few times is taken to be called this often in all.
EXPECTED_CALLS = 200
_FEW_CALLS = 16
# A gain that has not yet been lost in full must be at least this share of the calls' time.
_MIN_EXPECTED_GAIN = 0.06
_MAX_SEEN = 512


def fits(need: Sizes, capacities: Sizes) -> bool:
    return all(map(operator.le, need, capacities))


def envelope(sizes: Iterable[Sizes]) -> Sizes:
    return tuple(map(max, zip(*sizes)))


@dataclass
class Ledger:
    """The executables that serve one kind of call, and the calls that they have served.

    Attributes:
        held: The capacities that have an executable.
        seen: How many calls would have run fastest at each capacities.
        waste: At least the seconds that any one further executable would have saved them.
        is_foreseen: Whether `held` was chosen for all the calls that were to come.
        scale: For an owner whose costs follow from one measure of the model, that measure.
    """

    held: list[Sizes] = field(default_factory=list)
    seen: Counter[Sizes] = field(default_factory=Counter)
    waste: float = 0.0
    is_foreseen: bool = False
    scale: float = 0.0

    def cheapest(self, need: Sizes, cost: Cost) -> Sizes | None:
        return min([each for each in self.held if fits(need, each)], key=cost, default=None)

    def note(self, tight: Sizes, served: Sizes, cost: Cost, price: float) -> Sizes | None:
        """Records a call. Returns capacities that fit it, if an executable for them has now earned its `price`."""
        if tight in self.seen or len(self.seen) < _MAX_SEEN:
            self.seen[tight] += 1
            self.waste += max(cost(served) - cost(tight), 0)
        calls = self.seen.total()
        ahead = 1 if self.is_foreseen else max(EXPECTED_CALLS / max(calls, _FEW_CALLS), 1)
        if self.waste * ahead <= price:
            return None
        gains, spent = self._gains(self.seen, cost)
        self.waste = max(gains.values())
        gain, best = max((gain, each) for each, gain in gains.items() if fits(tight, each) or each == tight)
        return best if gain > min(price, max(price / ahead, _MIN_EXPECTED_GAIN * spent)) else None

    def foresee(self, largest: Sizes, calls: Counter[Sizes], repeats: float, cost: Cost, price: float) -> None:
        """Holds the capacities that make these `calls`, repeated, cheapest with their compiles."""
        if self.cheapest(largest, cost) is None:
            self.held.append(largest)
        self.is_foreseen = True
        while True:
            gain, best = max((gain, each) for each, gain in self._gains(calls, cost)[0].items())
            if gain * repeats <= price:
                return
            self.held.append(best)

    def _gains(self, calls: Counter[Sizes], cost: Cost) -> tuple[dict[Sizes, float], float]:
        """What an executable at each call's sizes would have saved all of them, and the time that they took."""
        sizes, counts = np.array(list(calls)), np.array(list(calls.values()))
        spent = np.array([cost(self.cheapest(each, cost) or each) for each in calls])
        saved = np.maximum(spent - np.array([cost(each) for each in calls])[:, None], 0)
        gains = (saved * (sizes <= sizes[:, None]).all(-1)) @ counts
        return dict(zip(calls, gains.tolist())), float(spent @ counts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "seen": list(self.seen.items())}

    @classmethod
    def from_json(cls, held: list[Any], seen: list[Any], **rest: Any) -> Ledger:
        return cls([*map(tuple, held)], Counter({tuple(sizes): count for sizes, count in seen}), **rest)
