"""Arithmetic, comparisons and logic."""

import functools
from typing import Any

import jax
import numpy as np

from ...graph import Node, Tensor, dtypes
from ..registry import lowers
from ..tracing.context import Array, is_known, require
from .numerics import as_float, chosen, exact_quotient, is_integer, rounds_once, widened

_UNARY = {
    "Abs": "abs",
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "BitwiseNot": "invert",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Round": "round",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
# These fold over any number of operands.
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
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
_SMALL_EXPONENTS = range(9)
_KEEP_TIES = {"Abs", "Add", "Cast", "Clip", "Max", "Min", "Neg", "Sub"}


def _unary(name: str, xp: Any, x: Array) -> Array:
    return getattr(xp, name)(x)


def _binary(name: str, xp: Any, *operands: Array) -> Array:
    return functools.reduce(getattr(xp, name), operands)


for _rule, _table in ((_unary, _UNARY), (_binary, _BINARY)):
    for _op, _name in _table.items():
        lowers(_op)(functools.partial(_rule, _name))


@lowers("Mean")
def mean(xp: Any, *operands: Array) -> Array:
    return (functools.reduce(xp.add, map(widened, operands)) / len(operands)).astype(operands[0].dtype)


def quotient(xp: Any, a: Array, b: Array) -> Array:
    return (a - xp.fmod(a, b)) // b if is_integer(a) else a / b  # integers round toward zero


def _require_divisor(a: Array, b: Array) -> None:
    if is_integer(b) and a.size:
        require((b != 0).all(), "integer division by zero")


@lowers("Div")
def div(xp: Any, a: Array, b: Array, *, node: Node) -> Array:
    _require_divisor(a, b)
    if xp is not np and not is_integer(a) and _is_rounded(node.outputs[0]):
        return exact_quotient(a, b)
    return quotient(xp, a, b)


def _is_rounded(tensor: Tensor, reach: int = 3) -> bool:
    """Whether a node rounds this to an integer, perhaps after a shift or a clip, as quantizing and `//` do."""
    return any(
        reader.kind in ("Ceil", "Floor", "Round")
        or (reader.kind == "Cast" and not dtypes.is_float(dtypes.from_onnx(reader.attrs["to"])))
        or (reach > 0 and reader.kind in _KEEP_TIES and _is_rounded(reader.outputs[0], reach - 1))
        for reader in tensor.outputs
    )


@lowers("Mod")
def mod(xp: Any, a: Array, b: Array, *, fmod: int = 0) -> Array:
    _require_divisor(a, b)
    if fmod:
        return xp.fmod(a, b)
    return xp.mod(a, b) if is_integer(a) else xp.copysign(xp.mod(a, b), b)  # a zero too has the divisor's sign


@lowers("Pow", hints=["exponent"])
def power(xp: Any, base: Array, exponent: Array) -> Array:
    if is_known(exponent) and exponent.size == 1 and exponent.item() in _SMALL_EXPONENTS:
        result = xp.broadcast_to(base ** int(exponent.item()), np.broadcast_shapes(base.shape, exponent.shape))
    elif not is_integer(base):
        result = xp.power(widened(base), exponent.astype(widened(base).dtype))
    elif is_integer(exponent):
        # Of the negative powers only those of 1 and -1 do not round to zero.
        exact = xp.power(base, xp.abs(exponent).astype(base.dtype))
        result = xp.where((exponent < 0) & (xp.abs(base) != 1), 0, exact)
    else:
        result = xp.power(as_float(base), exponent.astype(np.float64))
    return result.astype(base.dtype)


@lowers("BitShift")
def bit_shift(xp: Any, x: Array, amount: Array, *, direction: str) -> Array:
    return chosen("direction", direction, {"LEFT": xp.left_shift, "RIGHT": xp.right_shift})(x, amount)


@lowers("IsInf")
def is_inf(xp: Any, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((widened(x) == np.inf) & bool(detect_positive)) | ((widened(x) == -np.inf) & bool(detect_negative))


@lowers("Where")
def where(xp: Any, condition: Array, a: Array, b: Array) -> Array:
    return xp.where(condition, a, b)


@lowers("Clip")
def clip(xp: Any, x: Array, low: Array = None, high: Array = None) -> Array:
    x = x if low is None else xp.maximum(x, low.reshape(()))
    return x if high is None else xp.minimum(x, high.reshape(()))


@lowers("Erf")
@rounds_once
def erf(x: Array) -> Array:
    return jax.lax.erf(x)
