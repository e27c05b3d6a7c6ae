"""Sets of a tensor's elements, as unions of intersections of boolean facts.

In this form a union with what a set already holds changes nothing, so every layer of a stack gets the same set.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from . import masks
from .formulas import Fact, Fixed, Formulas, Function

Term = frozenset[Fact]
Live = frozenset[Term]

ALL: Live = frozenset([frozenset()])
NONE: Live = frozenset()

_MAX_TERMS = 8


class Sets(Formulas):
    """Each result holds at least the elements that it should. One that holds more only costs time."""

    def where(self, *facts: Fact) -> Live:
        return self._tidy([frozenset(facts)])

    def union(self, *sets: Live) -> Live:
        return self._tidy(NONE.union(*sets))

    def both(self, first: Live, second: Live) -> Live:
        return self._tidy(one | other for one in first for other in second)

    def without(self, live: Live, removed: Fact) -> Live:
        return self.both(live, self.where(self.map(np.logical_not, removed)))

    def arranged(self, live: Live, move: Function, *settings: Hashable) -> Live:
        return self.each(live, lambda fact: self.moved(fact, move, *settings))

    def reshaped(self, live: Live, old: masks.Dims, new: masks.Dims) -> Live:
        return self.arranged(live, masks.reshaped, old, new)

    def spread(self, live: Live, axes: Iterable[int]) -> Live:
        """All along `axes` wherever it is somewhere along them."""
        axes = tuple(axes)

        def spread(fact: Fact) -> Fact:
            along = tuple(axis % len(fact.shape) for axis in axes if fact.shape[axis] != 1)
            shape = tuple(1 if axis in along else size for axis, size in enumerate(fact.shape))
            return self.call(masks.spread, fact, along, shape=shape) if along else fact

        return self.each(live, spread)

    def unbroadcast(self, live: Live, dims: masks.Dims, rank: int) -> Live:
        """The elements of an operand of shape `dims` that broadcast to those of a tensor of this rank."""
        ones = [axis for axis, size in enumerate((1,) * (rank - len(dims)) + dims) if size == 1]
        return self.arranged(self.spread(live, ones), masks.with_rank, len(dims))

    def placed(self, live: Live, axis: int, size: int, positions: np.ndarray) -> Live:
        """The elements of a tensor with `size` along `axis` that are in `live` once `positions` are taken there."""
        taken, fixed = range(axis, axis + positions.ndim), self.fixed(positions)

        def placed(fact: Fact) -> Fact:
            if not fact.varies(taken):
                return self.moved(fact, masks.collapsed, axis, positions.ndim)
            shape = (*fact.shape[:axis], size, *fact.shape[axis + positions.ndim :])
            return self.call(masks.placed, fact, axis, size, fixed, positions.shape, shape=shape)

        return self.each(live, placed)

    def each(self, live: Live, change: Function) -> Live:
        return self._tidy(frozenset(map(change, term)) for term in live)

    def covers(self, live: Live, part: Live) -> bool:
        return self.union(live, part) == live

    def fact(self, live: Live, rank: int) -> Fact:
        """The set as one boolean array."""

        def make() -> Fact:
            terms = [self._joined(np.logical_and, term, rank, True) for term in live]
            return self._joined(np.logical_or, terms, rank, False)

        return self.once((live, rank), make)

    def _joined(self, function: Function, facts: Iterable[Fact], rank: int, empty: bool) -> Fact:
        small_first: Sequence[Fact] = sorted(facts, key=lambda fact: np.prod(fact.shape))
        return functools.reduce(
            functools.partial(self.map, function), small_first or [self.fixed(masks.full(rank, empty))]
        )

    def _tidy(self, terms: Iterable[Term]) -> Live:
        given = frozenset(terms)
        return self.once(("tidy", given), lambda: self._tidied(given))

    def _tidied(self, given: Live) -> Live:
        terms = {
            frozenset(fact for fact in term if not _is_uniform(fact, True))
            for term in given
            if not any(_is_uniform(fact, False) for fact in term)
        }
        if terms >= ALL or not terms:
            return ALL if terms else NONE
        rank = len(next(iter(next(iter(terms)))).shape)
        fixed = frozenset(term for term in terms if all(isinstance(fact, Fixed) for fact in term))
        if sum(map(len, fixed)) > 1:
            return self._tidy((terms - fixed) | {frozenset([self.fact(fixed, rank)])})
        kept = frozenset(term for term in terms if not any(other < term for other in terms))
        if len(kept) <= _MAX_TERMS:
            return kept
        whole = self.fact(kept, rank)
        return self.where(self.call(np.asarray, whole, shape=whole.shape))


def is_fixed(live: Live) -> bool:
    return all(isinstance(fact, Fixed) for term in live for fact in term)


def _is_uniform(fact: Fact, value: bool) -> bool:
    return isinstance(fact, Fixed) and fact.values.size == 1 and bool(fact.values.item()) == value
