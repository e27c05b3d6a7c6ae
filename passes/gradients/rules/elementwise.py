"""Arithmetic."""

import math
from typing import Any

from ....graph import Builder, Tensor
from ..registry import Terms, gradient, zero_gradient

zero_gradient("Ceil", "Floor", "Round", "Shape", "Sign", "Size")


@gradient("Add", "Sum", broadcasts=True)
def add(b: Builder, dy: Tensor, y: Tensor, *operands: Tensor) -> Terms:
    return lambda: dy


@gradient("Sub", broadcasts=True)
def sub(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: dy, lambda: b.Neg(dy)


@gradient("Mul", broadcasts=True)
def mul(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: b.Mul(dy, q), lambda: b.Mul(dy, p)


@gradient("Div", broadcasts=True)
def div(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: b.Div(dy, q), lambda: b.Neg(b.Mul(b.Div(dy, q), y))


@gradient("Pow", broadcasts=True)
def power(b: Builder, dy: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Terms:
    return (
        lambda: b.Mul(dy, b.Mul(b.CastLike(exponent, base), b.Pow(base, b.Sub(exponent, 1)))),
        lambda: b.CastLike(b.Mul(dy, b.Mul(y, b.Log(base))), exponent),
    )


@gradient("Where", broadcasts=True)
def where(b: Builder, dy: Tensor, y: Tensor, condition: Tensor, p: Tensor, q: Tensor) -> Terms:
    return None, lambda: b.Where(condition, dy, 0), lambda: b.Where(condition, 0, dy)


@gradient("Cast", "CastLike", operands=[0])
def cast(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *rest: Tensor, **attrs: Any) -> Terms:
    return lambda: b.CastLike(dy, x) if x.dtype is None else b.cast(dy, x.dtype)


@gradient("Neg")
def neg(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: b.Neg(dy)


@gradient("Sqrt")
def sqrt(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: b.Div(dy, b.Add(y, y))


@gradient("Tanh")
def tanh(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: b.Mul(dy, b.Sub(1, b.Mul(y, y)))


@gradient("Erf")
def erf(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: b.Mul(dy, b.Mul(b.Exp(b.Neg(b.Mul(x, x))), 2 / math.sqrt(math.pi)))
