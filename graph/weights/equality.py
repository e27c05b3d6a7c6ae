"""Finds weights with the same bytes, reading no more of them than it takes."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from . import memory
from .handles import FileWeight, Weight

# With more lookalikes than this, hashing each once is cheaper than comparing each pair.
_MAX_COMPARED = 4


def fingerprint(weight: Weight) -> Hashable:
    """Equal for equal weights, and for few others. It reads one page."""
    return weight.dtype, weight.shape, weight.sample()


def are_equal(first: Weight, second: Weight) -> bool:
    """Whether the types, the shapes and all the bytes agree, so -0.0 differs from 0.0 and a NaN equals itself."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first is second or _is_same_range(first, second):
        return True
    with contextlib.closing(first.chunks()) as left, contextlib.closing(second.chunks()) as right:  # type: ignore[type-var]
        return all(map(memory.same_bytes, left, right))


def _is_same_range(first: Weight, second: Weight) -> bool:
    if not isinstance(first, FileWeight) or not isinstance(second, FileWeight):
        return False
    return first.file is second.file and first.offset == second.offset


def find_equal(weight: Weight, lookalikes: Sequence[Weight]) -> Weight | None:
    """The one of `lookalikes` that equals `weight`."""
    candidates: Iterable[Weight] = lookalikes
    if len(lookalikes) > _MAX_COMPARED:
        candidates = (other for other in lookalikes if other.digest() == weight.digest())
    return next((other for other in candidates if are_equal(weight, other)), None)


class DistinctWeights:
    """A set of weights, by value."""

    def __init__(self) -> None:
        self._first: dict[Weight, Weight] = {}
        self._lookalikes: defaultdict[Hashable, list[Weight]] = defaultdict(list)

    def find(self, weight: Weight) -> Weight | None:
        """The member that equals `weight`."""
        return self._first.get(weight) or find_equal(weight, self._lookalikes.get(fingerprint(weight), ()))

    def add(self, weight: Weight) -> Weight:
        """Returns the member that equals `weight`, which is `weight` itself if it is new."""
        if weight not in self._first:
            lookalikes = self._lookalikes[fingerprint(weight)]
            if (first := find_equal(weight, lookalikes)) is None:
                lookalikes.append(first := weight)
            self._first[weight] = first
        return self._first[weight]
