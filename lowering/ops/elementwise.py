"""Arithmetic, comparisons and logic."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..context import Array, is_known
from ..registry import lowers

_UNARY = {
    "Abs": "abs",
    "Ceil": "ceil",
    "Cos": "cos",
    "Exp": "exp",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sign": "sign",
    "Sin": "sin",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
# These fold over any number of operands.
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Sum": "add",
    "Xor": "logical_xor",
}


def _unary(name: str, xp: Any, x: Array) -> Array:
    return getattr(xp, name)(x)


def _binary(name: str, xp: Any, *operands: Array) -> Array:
    return functools.reduce(getattr(xp, name), operands)


for _rule, _table in ((_unary, _UNARY), (_binary, _BINARY)):
    for _op, _name in _table.items():
        lowers(_op)(functools.partial(_rule, _name))


@lowers("Div")
def div(xp: Any, a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.integer):
        return (a - xp.fmod(a, b)) // b  # rounds toward zero
    return a / b


@lowers("Mod")
def mod(xp: Any, a: Array, b: Array, *, fmod: int = 0) -> Array:
    return xp.fmod(a, b) if fmod else xp.mod(a, b)


@lowers("Pow", hints=["exponent"])
def power(base: Array, exponent: Array) -> Array:
    if is_known(exponent) and exponent.size == 1 and exponent.item() in range(9):
        return jnp.broadcast_to(base ** int(exponent.item()), np.broadcast_shapes(base.shape, exponent.shape))
    return jnp.power(base, exponent).astype(base.dtype)


@lowers("Where")
def where(xp: Any, condition: Array, a: Array, b: Array) -> Array:
    return xp.where(condition, a, b)


@lowers("Clip")
def clip(xp: Any, x: Array, low: Array = None, high: Array = None) -> Array:
    x = x if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


@lowers("Erf")
def erf(x: Array) -> Array:
    return jax.lax.erf(x)
