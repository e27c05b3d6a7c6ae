"""Which keys an attention's queries can see, from arrays of the size of [batch, keys].

A mask is an elementwise formula. Its fixed [queries, keys] operands, such as a causal triangle, take one value within a
band and another outside it. Those that follow the queries alone take a few values in a batch. So the formula is
evaluated once for each of these cases, and not once for each query.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import masks
from .facts import BLOCKING_GAP
from .formulas import Fact, Fixed, Map, Routine
from .live import NONE, Live, Sets

# Marks the sets that hold an attention's keys.
KEYS = "<keys>"
# A key whose mask is above this outweighs every one that is blocked.
_ANCHOR = -BLOCKING_GAP / 50
_MAX_PLANES = 3


class Band(NamedTuple):
    """The least and the most that a key's position may exceed a query's by."""

    low: int
    high: int


class _Sight(NamedTuple):
    """A batch's mask, for each kind of query. The first three are [batch, kinds, keys].

    Attributes:
        seen: The keys that are not blocked within the band.
        leaked: Those that are not blocked outside it.
        possible: Those that are not at -inf, which a query may weigh if it is blind.
        is_blind: [batch, queries]; whether every key of a query may be blocked.
        kinds: Indexes the first two axes of the above, to give [batch, queries]. None if there is one kind.
        lengths: [batch, kinds]; how many keys the mask shows, if it only hides the rest, and otherwise -1.
    """

    seen: np.ndarray
    leaked: np.ndarray
    possible: np.ndarray
    is_blind: np.ndarray
    kinds: Any
    lengths: np.ndarray


class Visibility:
    """For all the attentions that share a mask.

    Args:
        mask: What is added to the scores, with four axes.
        trusts_only_own_key: A learned bias might hide keys too, though none hides a query from itself.

    Attributes:
        band: Outside it the mask takes another value.
        may_be_plain: Whether a batch's mask may come down to the band and a length for each example.
    """

    def __init__(self, do: Sets, mask: Fact, dims: masks.Dims, trusts_only_own_key: bool) -> None:
        self._do = do
        self._dims = batch, _, queries, keys = dims
        leaves = _leaves(mask)
        planes = [leaf for leaf in leaves if isinstance(leaf, Fixed) and leaf.varies([2])]
        self.band = _band(planes, queries, keys) if planes else None
        rest = [leaf for leaf in leaves if leaf not in planes]
        self._is_dense = (planes and not self.band) or any(leaf.varies([2]) and leaf.varies([1, 3]) for leaf in rest)
        if self._is_dense:
            self.band, planes, rest = None, [], [mask]
        self._of_queries = [k for k, leaf in enumerate(rest) if leaf.varies([2]) and not self._is_dense]
        cases = list(itertools.product(*(_two_values(plane.values) for plane in planes)))
        self._cases = [np.array(values).reshape(-1, 1, 1, 1, 1) for values in zip(*cases)]
        self._evaluate = Routine([mask], given=[*rest, *planes])
        self._zeros = np.zeros((1, batch, 1, 1, keys), np.float32)
        self._keys, self._queries = np.arange(keys), np.arange(queries)
        trusted = Band(0, 0) if trusts_only_own_key and keys == queries else self.band
        low, high = trusted or (-queries, keys)
        self._first, self._end = (np.clip(self._queries + by, 0, keys) for by in (low, high + 1))
        self._is_banded = trusted is not None
        self._sight = do.call(self._look, *rest, shape=None)
        self._tags = mask.tags | {KEYS}
        self._found: list[tuple[Live, Live]] = []
        self.may_be_plain = not mask.varies([1]) and not self._is_dense and (not self.band or queries == keys)

    @property
    def window(self) -> int | None:
        """How many keys a query has up to its own, if the band limits that."""
        return 1 - self.band.low if self.band and self.band.low > 1 - self._dims[2] else None

    def keys(self, queries: Live) -> Live:
        """The keys, [batch, 1, keys, 1], of these queries, and of those keys in turn if they are queries too."""
        do, (batch, _, count, length) = self._do, self._dims
        for served, keys in self._found:
            if do.covers(served, queries):
                return keys
        fact = do.call(self._reach, self._sight, do.fact(queries, 4), shape=(batch, 1, length, 1), tags=self._tags)
        keys = do.where(fact)
        own = do.arranged(keys, masks.section, 2, length - count, length) if count <= length else NONE
        self._found.append((do.union(queries, own), keys))
        return keys

    def lengths(self, queries: Live) -> Fact:
        """For each example, the number of keys that stands for the mask of these queries. -1 where none does."""
        return self._do.call(self._lengths, self._sight, self._do.fact(queries, 4), shape=None)

    def _look(self, *leaves: np.ndarray) -> _Sight:
        values = list(leaves)
        kinds: Any = None
        if self._is_dense and leaves[0].shape[2] > 1:
            kinds = slice(None), self._queries
        elif self._of_queries:
            kinds = np.arange(self._dims[0])[:, None], self._sort_queries(values)
        table = self._evaluate(*values, *self._cases)[0] + self._zeros
        highest = table[:, :, 0] if table.shape[2] == 1 else table.max(2)
        lowest = highest[0] if table.shape[2] == 1 else table[0].min(1)
        outside = highest[1:].max(0, initial=-np.inf)
        seen, leaked, anchors = ~(highest[0] < -BLOCKING_GAP), ~(outside < -BLOCKING_GAP), lowest > _ANCHOR
        if self._is_banded:
            before = np.zeros((*anchors.shape[:2], anchors.shape[2] + 1), np.int32)
            np.add.accumulate(anchors, 2, np.int32, before[:, :, 1:])
            at = kinds or (slice(None), 0)
            is_blind = before[(*at, self._first)] >= before[(*at, self._end)]
        else:
            is_blind = ~anchors.any(2)[kinds or ...]
        is_shown = highest[0] == 0
        counts = is_shown.sum(2)
        is_odd = (is_shown != (self._keys < counts[:, :, None])) | (seen != is_shown) | leaked
        possible = (highest[0] != -np.inf) | (outside != -np.inf)
        return _Sight(seen, leaked, possible, is_blind, kinds, np.where(is_odd.any(2), -1, counts))

    def _sort_queries(self, leaves: list[np.ndarray]) -> np.ndarray:
        """The kind of each query. The leaves that follow the queries are given one entry for each kind instead."""
        shape = self._dims[0], self._dims[2]
        columns = [np.broadcast_to(leaves[k][:, 0, :, 0], shape).ravel() for k in self._of_queries]
        if all(((column == 0) | (column == 1)).all() for column in columns):
            kinds = sum(column.astype(np.intp) << bit for bit, column in enumerate(columns))
            samples = [(np.arange(1 << len(columns)) >> bit & 1).astype(x.dtype) for bit, x in enumerate(columns)]
            for k, sample in zip(self._of_queries, samples):
                leaves[k] = sample.reshape(1, 1, -1, 1)
            return np.reshape(kinds, shape)
        return np.broadcast_to(self._queries, shape)

    def _reach(self, sight: _Sight, live: np.ndarray) -> np.ndarray:
        batch, _, count, length = self._dims
        queries = live[:, 0, :, 0] | np.zeros((batch, count), bool)
        while True:
            keys = self._reached(sight, queries)
            if count > length or not (added := keys[:, length - count :] > queries).any():
                return keys[:, None, :, None]
            queries = queries | added

    def _reached(self, sight: _Sight, queries: np.ndarray) -> np.ndarray:
        seen = sight.seen
        if self.band and self.band.high <= self._dims[3] - self._dims[2]:
            last = self._queries[-1] - queries[:, ::-1].argmax(1)
            seen = seen & (self._keys <= last[:, None, None] + self.band.high)
        blind = (queries & sight.is_blind).any(1)
        keys = seen | sight.leaked | (sight.possible & blind[:, None, None])
        if sight.kinds is None:
            return keys[:, 0] & queries.any(1, keepdims=True)
        is_asked = np.zeros(keys.shape[:2], bool)
        is_asked[np.nonzero(queries)[0], np.broadcast_to(sight.kinds[1], queries.shape)[queries]] = True
        return (keys & is_asked[:, :, None]).any(1)

    def _lengths(self, sight: _Sight, live: np.ndarray) -> np.ndarray:
        queries, own = live[:, 0, :, 0], sight.lengths[sight.kinds or ...]
        if sight.kinds is None and not self.window:
            return np.where(
                (queries & sight.is_blind).any(1) | (queries.any(1) & (own[:, 0] < 1)), -1, np.maximum(own[:, 0], 0)
            )
        lengths = np.where(queries, own, 0).max(1)
        is_odd = (own != lengths[:, None]) | sight.is_blind
        if self.window:  # which then stands in for the lengths
            is_odd = is_odd | (self._queries >= own)
        return np.where((queries & is_odd).any(1), -1, lengths)


def _leaves(mask: Fact) -> list[Fact]:
    """The largest parts of a formula that do not follow both the queries and anything but the examples."""
    found: dict[Fact, None] = {}
    pending = [mask]
    for fact in pending:
        if isinstance(fact, Map) and fact.varies([2]) and fact.varies([1, 3]):
            pending += [operand for operand in fact.arguments if operand not in pending]
        else:
            found[fact] = None
    return list(found)


def _band(planes: Sequence[Fixed], queries: int, keys: int) -> Band | None:
    """Where all the planes are as for the last query's last key, if that is a band and each has two values."""
    if len(planes) > _MAX_PLANES or any(plane.varies([0, 1]) for plane in planes):
        return None
    inside = np.ones((queries, keys), bool)
    for plane in planes:
        own, other = _two_values(values := plane.values[0, 0])
        if not ((values == own) | (values == other)).all():
            return None
        inside &= values == own
    band = Band(int(inside[-1].argmax()) + 1 - queries, keys - 1 - int(inside[0, ::-1].argmax()))
    expected = np.tri(queries, keys, band.high, bool) & ~np.tri(queries, keys, band.low - 1, bool)
    return band if np.array_equal(inside, expected) else None


def _two_values(plane: np.ndarray) -> tuple[Any, Any]:
    own = plane.flat[-1]
    return own, plane.flat[(plane != own).argmax()]
