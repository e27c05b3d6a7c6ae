"""Host arithmetic that is written down once for a graph, and evaluated for each batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Tensor

_MAX_COMPARED_SIZE = 1 << 15


@dataclass(frozen=True)
class Formula:
    """An array that depends on the batch."""

    slot: int
    questions: frozenset[int]


# An array that is the same for every batch, or a formula for one that is not.
Value = np.ndarray | Formula


class _Distinct(dict[Hashable, np.ndarray]):
    """Makes equal arrays one object, so that a layer which repeats another is recognised by identity."""

    def __call__(self, array: np.ndarray) -> np.ndarray:
        is_small = array.size <= _MAX_COMPARED_SIZE
        return self.setdefault((array.shape, array.dtype, array.tobytes()) if is_small else id(array), array)


class Formulas:
    """A list of steps over the values of some tensors, the `questions`."""

    def __init__(self) -> None:
        self.questions: dict[Tensor, Formula] = {}
        self._steps: list[tuple[Callable[..., np.ndarray] | None, Sequence[Any]]] = []
        self._recorded: dict[Hashable, Value] = {}
        self._distinct = _Distinct()

    def ask(self, tensor: Tensor) -> Formula:
        if tensor not in self.questions:
            self.questions[tensor] = self._add(None, [tensor])
        return self.questions[tensor]

    def __call__(self, function: Callable[..., np.ndarray], *arguments: Any) -> Value:
        """The value of a pure function. Arguments other than Values must be hashable."""
        arguments = tuple(self._distinct(a) if isinstance(a, np.ndarray) else a for a in arguments)
        key = _identity(function, arguments)
        if key not in self._recorded:
            varies = any(isinstance(argument, Formula) for argument in arguments)
            self._recorded[key] = self._add(function, arguments) if varies else self._distinct(function(*arguments))
        return self._recorded[key]

    def evaluate(self, answers: Mapping[Tensor, np.ndarray]) -> Callable[[Value], np.ndarray]:
        """Runs every step for one batch, and returns a look-up."""
        results: list[np.ndarray] = []
        computed: dict[Hashable, np.ndarray] = {}
        distinct = _Distinct()
        with np.errstate(all="ignore"):
            for function, arguments in self._steps:
                if function is None:
                    results.append(answers[arguments[0]])
                    continue
                values = [results[a.slot] if type(a) is Formula else a for a in arguments]
                if (key := _identity(function, values)) not in computed:
                    computed[key] = distinct(function(*values))
                results.append(computed[key])
        return lambda value: results[value.slot] if isinstance(value, Formula) else distinct(value)

    def _add(self, function: Callable[..., np.ndarray] | None, arguments: Sequence[Any]) -> Formula:
        self._steps.append((function, arguments))
        slot = len(self._steps) - 1
        asked = (each for argument in arguments if isinstance(argument, Formula) for each in argument.questions)
        return Formula(slot, frozenset(asked if function else [slot]))


def _identity(function: Callable[..., Any], arguments: Sequence[Any]) -> Hashable:
    return function, *[(id(a), None) if type(a) is np.ndarray else a for a in arguments]
