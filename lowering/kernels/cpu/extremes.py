"""Maxima and minima that keep a NaN, on a target whose reductions drop it."""

import functools
from typing import Any

import jax.numpy as jnp

from ....graph import Node, dtypes
from ...ops import pooling, reductions  # noqa: F401
from ...registry import RULES, lowers
from ...tracing.context import Array, current


def _drops_nans(x: Array, *operands: Array, **attrs: Any) -> bool:
    return current().target.has_faulty_reductions and dtypes.is_float(x.dtype)


def _keeping_nans(kind: str, winner: int, x: Array, *operands: Array, node: Node, **attrs: Any) -> Any:
    """Asks the op itself where a NaN took part, by marking each with a value that wins over zero."""
    rule = RULES[kind]
    reduce = functools.partial(rule.function, *([jnp] if rule.runs_on_host else []))
    attrs |= {"node": node} if "node" in rule.keywords else {}
    y = reduce(x, *operands, **attrs)
    if isinstance(y, tuple):  # a pool that compares by itself, to find the positions
        return y
    marks = jnp.where(jnp.isnan(x), winner, 0).astype(x.dtype)
    return jnp.where(reduce(marks, *operands, **attrs) == winner, jnp.nan, y)


for _kind, _winner in {"GlobalMaxPool": 1, "MaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}.items():
    lowers(_kind, when=_drops_nans)(functools.partial(_keeping_nans, _kind, _winner))
