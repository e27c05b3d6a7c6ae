"""The 16-bit copies of trained weights. A step's update writes the next ones, so that no step converts a weight."""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp

from ...graph.weights.prepared import Form
from ...lowering import Program
from ..weights.prepared import prepare
from .criteria import Arrays


def copies_of(forms: tuple[Form, ...], parameters: Arrays) -> list[Any]:
    return [prepare(jnp, form, parameters) for form in forms]


class Copies:
    """Holds those that the last program read, for as long as the parameters stay the same."""

    def __init__(self, variable: Collection[str]) -> None:
        self._variable = variable
        self._read: weakref.WeakKeyDictionary[Program, tuple[Any, ...]] = weakref.WeakKeyDictionary()
        self._held: tuple[Any, tuple[Form, ...], list[Any]] = None, (), []

    def read_by(self, program: Program) -> tuple[tuple[str, ...], tuple[Form, ...]]:
        """The names and forms of the copies among the program's weights."""
        if program not in self._read:
            own = [tensor for tensor in program.prepared if tensor.weight.sources[0] in self._variable]
            self._read[program] = tuple(tensor.name for tensor in own), tuple(tensor.weight.form for tensor in own)
        return self._read[program]

    def current(self, forms: tuple[Form, ...], parameters: Arrays, chore: Callable[..., list[Any]]) -> list[Any]:
        if forms and (self._held[0] is not parameters or self._held[1] != forms):
            self._held = None, (), []  # their memory is free before the new ones take theirs
            self.keep(forms, parameters, chore(forms, functools.partial(copies_of, forms), None, parameters))
        return self._held[2] if forms else []

    def keep(self, forms: tuple[Form, ...], parameters: Arrays, copies: list[Any]) -> None:
        self._held = parameters, forms, copies
