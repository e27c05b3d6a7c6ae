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
        inside: The mask within the band, where it is highest among the heads.
        outside: The same outside the band, or None if there is no band.
        seen: The keys that are not blocked within the band.
        leaks: Whether some are not blocked outside it.
        is_blind: [batch, queries]; whether every key of a query may be blocked. None if that is so for none.
        kinds: Indexes the first two axes of the first three, to give [batch, queries]. None if there is one kind.
    """

    inside: np.ndarray
    outside: np.ndarray | None
    seen: np.ndarray
    leaks: bool
    is_blind: np.ndarray | None
    kinds: Any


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
        self._keys, self._queries = np.arange(keys, dtype=np.int32), np.arange(queries)
        trusted = Band(0, 0) if trusts_only_own_key and keys == queries else self.band
        low, high = trusted or (-queries, keys)
        self._first, self._end = (np.clip(self._queries + by, 0, keys) for by in (low, high + 1))
        self._all_see_the_first_key = not self._first.any() and self._end.all()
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
        table = self._evaluate(*values, *self._cases)[0]
        table = table.reshape(-1, *table.shape[-4:])
        if table.shape[1::3] != self._zeros.shape[1::3] or table.dtype != np.float32:
            table = table + self._zeros
        highest, lowest = (table[:, :, 0], table[0, :, 0]) if table.shape[2] == 1 else (table.max(2), table[0].min(1))
        outside = None if len(table) == 1 else highest[1] if len(table) == 2 else highest[1:].max(0)
        leaks = outside is not None and not outside.max() < -BLOCKING_GAP
        seen = ~(highest[0] < -BLOCKING_GAP)  # NaN is seen
        return _Sight(highest[0], outside, seen, leaks, self._blind(lowest > _ANCHOR, kinds), kinds)

    def _blind(self, anchors: np.ndarray, kinds: Any) -> np.ndarray | None:
        if self._all_see_the_first_key and anchors[:, :, 0].all():
            return None
        before = np.zeros((*anchors.shape[:2], anchors.shape[2] + 1), np.int32)
        np.add.accumulate(anchors, 2, np.int32, before[:, :, 1:])
        at = kinds or (slice(None), 0)
        return before[(*at, self._first)] >= before[(*at, self._end)]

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
        # Keys that are queries too see no more than the query that saw them, unless they differ from it.
        is_closed = count > length or (sight.kinds is None and sight.is_blind is None and not sight.leaks)
        while True:
            keys = self._reached(sight, queries)
            if is_closed or not (added := keys[:, length - count :] > queries).any():
                return keys[:, None, :, None]
            queries = queries | added

    def _reached(self, sight: _Sight, queries: np.ndarray) -> np.ndarray:
        keys = sight.seen
        if self.band and self.band.high <= self._dims[3] - self._dims[2]:
            last = self._dims[2] - 1 + self.band.high - queries[:, ::-1].argmax(1)
            keys = keys & (self._keys <= last.astype(np.int32)[:, None, None])
        if sight.outside is not None and sight.leaks:
            keys = keys | ~(sight.outside < -BLOCKING_GAP)
        if sight.is_blind is not None:  # such a query may weigh any key that is not at -inf
            highest = sight.inside if sight.outside is None else np.maximum(sight.inside, sight.outside)
            keys = keys | ((highest != -np.inf) & (queries & sight.is_blind).any(1)[:, None, None])
        if sight.kinds is None:
            return keys[:, 0] & queries.any(1, keepdims=True)
        is_asked = np.zeros(keys.shape[:2], bool)
        is_asked[np.nonzero(queries)[0], np.broadcast_to(sight.kinds[1], queries.shape)[queries]] = True
        return (keys & is_asked[:, :, None]).any(1)

    def _lengths(self, sight: _Sight, live: np.ndarray) -> np.ndarray:
        queries, is_shown = live[:, 0, :, 0], sight.inside == 0
        own = is_shown.sum(2, dtype=np.int32)
        is_odd = (is_shown != (self._keys < own[:, :, None])) | (sight.seen != is_shown)
        if sight.outside is not None and sight.leaks:
            is_odd |= ~(sight.outside < -BLOCKING_GAP)
        if sight.kinds is None and sight.is_blind is None and not self.window and not is_odd.any():
            return own[:, 0]
        own = np.where(is_odd.any(2), -1, own)[sight.kinds or ...]
        lengths = np.where(queries, own, 0).max(1, initial=0)
        is_unfit = (own != lengths[:, None]) | (False if sight.is_blind is None else sight.is_blind)
        if self.window:  # which then stands in for the lengths
            is_unfit = is_unfit | (self._queries >= own)
        return np.where((queries & is_unfit).any(1), -1, lengths)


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
