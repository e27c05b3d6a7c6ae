"""Weights in the form that a tuned program reads them in. Each is made once, and lives as long as its source."""

import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ...graph.weights.memory import aligned_copy
from ...lowering import Program
from ...lowering.registry import RULES
from ...passes.prepare_weights import PreparedWeight
from ..devices import put

_lock = threading.Lock()
# By the source's identity, since equal weights are one array.
_forms: dict[int, dict[Hashable, jax.Array]] = {}
_wanted: weakref.WeakKeyDictionary[Program, dict[str, PreparedWeight]] = weakref.WeakKeyDictionary()


def with_prepared(program: Program, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """`weights`, and those that `program` reads in another form."""
    if (wanted := _wanted.get(program)) is None:
        wanted = _wanted[program] = {t.name: t.weight for t in program.weights if isinstance(t.weight, PreparedWeight)}
    if not wanted:
        return weights
    with _lock:
        return {**weights, **{name: _prepared(weights[form.source], form) for name, form in wanted.items()}}


def _prepared(source: jax.Array, form: PreparedWeight) -> jax.Array:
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
