"""Weights in the form that a tuned program reads them in. Each is made once, and lives as long as its source."""

import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ...graph.weights.memory import aligned_copy
from ...graph.weights.templates import PreparedWeight
from ...lowering import Program
from ...lowering.registry import RULES
from ..devices import put

_lock = threading.Lock()
# By the source's identity, since equal weights are one array.
_forms: dict[int, dict[Hashable, jax.Array]] = {}


class Arguments:
    """Weights on devices, as programs take them.

    Attributes:
        stored: The weights as the model has them. Its `in_use()` is a context that gives them by name.
    """

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        self._read: weakref.WeakKeyDictionary[Program, tuple[Any, Mapping[str, Any]]] = weakref.WeakKeyDictionary()

    def read_by(self, program: Program, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
        """The stored `arrays`, and those that `program` reads in another form."""
        if not program.prepared:
            return arrays
        source, found = self._read.get(program, (None, arrays))
        if source is not arrays:  # they are replaced when a file changes under them
            with _lock:
                found = {**arrays, **{t.name: _prepared(arrays, t.weight) for t in program.prepared}}
            self._read[program] = arrays, found
        return found


def _prepared(arrays: Mapping[str, Any], form: PreparedWeight) -> Any:
    if isinstance(source := arrays[form.source], jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(form.shape, form.dtype, sharding=source.sharding)
    if (forms := _forms.get(id(source))) is None:
        forms = _forms[id(source)] = {}
        weakref.finalize(source, _forms.pop, id(source))
    if (key := (form.kind, *form.attrs.items())) not in forms:
        values = RULES[form.kind].function(np, np.asarray(source), **form.attrs)
        forms[key] = put(aligned_copy(values), source.sharding)
    return forms[key]


def prepared_bytes() -> int:
    with _lock:
        return sum(array.nbytes for forms in list(_forms.values()) for array in forms.values())
