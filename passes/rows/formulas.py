"""Host arithmetic that is written down once for a graph, and evaluated for each batch.

Equal facts are one object, however they were reshaped on the way. That is how a layer is seen to repeat another.
"""

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import masks

Function = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Fact:
    """An array that stands for a tensor, in the form of `masks`. `tags` name the inputs that it follows from."""

    shape: masks.Dims
    tags: frozenset[str]

    def varies(self, axes: Iterable[int]) -> bool:
        return any(self.shape[axis] != 1 for axis in axes)


@dataclass(frozen=True, eq=False)
class Fixed(Fact):
    """One that is the same for every batch."""

    values: Any


@dataclass(frozen=True, eq=False)
class Result(Fact):
    """What a function returns. With no function, it is an input of the model."""

    function: Function | None
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Map(Result):
    """That of an elementwise function."""


@dataclass(frozen=True, eq=False)
class View(Fact):
    """The elements of a result at some flat positions."""

    source: Result
    positions: np.ndarray


class Formulas:
    """Makes facts. What does not depend on the batch is computed at once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def fixed(self, values: Any) -> Fixed:
        values = masks.compact(values)
        return self.once(_content(values), lambda: Fixed(values.shape, frozenset(), values))

    def input(self, name: str, shape: masks.Dims) -> Result:
        return self.once(name, lambda: Result(shape, frozenset([name]), None, ()))

    def call(
        self, function: Function, *arguments: Any, shape: masks.Dims | None, tags: frozenset[str] | None = None
    ) -> Fact:
        """The result of a pure function, of this shape, or no array if that is None. Other arguments are hashable."""
        return self._result(Result, function, arguments, shape, tags)

    def map(self, function: Function, *operands: Fact) -> Fact:
        rank = max(len(operand.shape) for operand in operands)
        operands = tuple(self.moved(x, masks.with_rank, rank) if len(x.shape) < rank else x for x in operands)
        return self._result(Map, function, operands, np.broadcast_shapes(*(x.shape for x in operands)), None)

    def moved(self, fact: Fact, move: Function, *settings: Hashable) -> Fact:
        """`move(array, *settings)`, for a function that only rearranges elements. It costs a batch nothing."""

        def make() -> Fact:
            if isinstance(fact, Fixed):
                return self.fixed(move(fact.values, *settings))
            if isinstance(fact, Map):
                assert fact.function is not None
                return self.map(fact.function, *(self.moved(operand, move, *settings) for operand in fact.arguments))
            source: Any = fact.source if isinstance(fact, View) else fact
            before = fact.positions if isinstance(fact, View) else _all_positions(fact.shape)
            after = masks.compact(move(before, *settings))
            if after.shape == source.shape and _is_in_order(after, source):
                return source
            return self.once((source, _content(after)), lambda: View(after.shape, fact.tags, source, after))

        return self.once((fact, move, settings), make)

    def _result(
        self,
        kind: type[Result],
        function: Function,
        arguments: tuple[Any, ...],
        shape: masks.Dims | None,
        tags: frozenset[str] | None,
    ) -> Fact:
        def make() -> Fact:
            facts = [argument for argument in arguments if isinstance(argument, Fact)]
            if not all(isinstance(fact, Fixed) for fact in facts):
                inherited = frozenset().union(*(fact.tags for fact in facts))
                return kind(shape or (), inherited if tags is None else tags, function, arguments)
            with np.errstate(all="ignore"):
                values = function(*(each.values if isinstance(each, Fixed) else each for each in arguments))
            return Fixed((), frozenset(), values) if shape is None else self.fixed(values)

        return self.once((function, arguments), make)


class Routine:
    """A flat list of steps that computes some facts from others, the `given` ones, or else from the model's inputs.

    Attributes:
        inputs: The names of the inputs that it reads, after the given facts.
    """

    def __init__(self, wanted: Sequence[Fact], given: Sequence[Fact] = ()) -> None:
        self.inputs: list[str] = []
        self._slots: dict[Fact, int] = {fact: slot for slot, fact in enumerate(given)}
        self._fed = list(self._slots.values())
        self._values: list[Any] = [None] * len(given)
        self._steps: list[tuple[int, Function, Function]] = []
        pending = list(wanted)
        while pending:  # with no recursion, since each layer may add to the chain
            missing = [each for each in _parts(pending[-1]) if each not in self._slots]
            if missing and pending[-1] not in self._slots:
                pending += missing
            elif (fact := pending.pop()) not in self._slots:
                self._slots[fact] = self._add(fact)
        self._results = _getter([self._slots[fact] for fact in wanted])

    def __call__(self, *arrays: np.ndarray) -> Sequence[Any]:
        values = self._values.copy()
        for slot, array in zip(self._fed, arrays):
            values[slot] = array
        for slot, function, arguments in self._steps:
            values[slot] = function(*arguments(values))
        return self._results(values)

    def _add(self, fact: Fact) -> int:
        slot = self._hold(fact.values if isinstance(fact, Fixed) else None)
        if isinstance(fact, View):
            is_whole = _is_in_order(fact.positions, fact.source)
            slots = [self._slots[fact.source], self._hold(fact.shape if is_whole else fact.positions)]
            self._steps.append((slot, _reshaped if is_whole else np.take, _getter(slots)))
        elif isinstance(fact, Result) and fact.function is not None:
            slots = [self._slots[each] if isinstance(each, Fact) else self._hold(each) for each in fact.arguments]
            self._steps.append((slot, fact.function, _getter(slots)))
        elif isinstance(fact, Result):
            self.inputs += fact.tags
            self._fed.append(slot)
        return slot

    def _hold(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _parts(fact: Fact) -> list[Fact]:
    if isinstance(fact, Result):
        return [argument for argument in fact.arguments if isinstance(argument, Fact)]
    return [fact.source] if isinstance(fact, View) else []


def _getter(slots: Sequence[int]) -> Function:
    """Takes the items at `slots` from a list, as a sequence even if there is one or none."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _reshaped(array: np.ndarray, shape: masks.Dims) -> np.ndarray:
    return array.reshape(shape)


def _all_positions(shape: masks.Dims) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _is_in_order(positions: np.ndarray, source: Fact) -> bool:
    return positions.size == math.prod(source.shape) and np.array_equal(positions, _all_positions(positions.shape))


def _content(array: np.ndarray) -> Hashable:
    return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()
