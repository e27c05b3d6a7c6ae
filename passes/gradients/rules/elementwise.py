"""Arithmetic, and functions of one element."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ....graph import Builder, Node, Tensor
from ..registry import Term, Terms, gradient, zero_gradient
from ..values import cast_like
from .common import divide_or_zero, output_of

zero_gradient("Ceil", "Floor", "Round", "Sign", "Hardmax")  # constant between their steps
zero_gradient("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
zero_gradient("ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "IsInf", "IsNaN", "BitCast", "MelWeightMatrix")
zero_gradient("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
zero_gradient("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow")


def unary(kind: str, term: Callable[..., Tensor]) -> None:
    """Registers `term(b, dy, y, x, **attrs)` as the gradient of an elementwise op with one input."""

    @gradient(kind, broadcasts=True, wide=True)
    def rule(b: Builder, dy: Tensor, y: Tensor, x: Tensor, **attrs: Any) -> Terms:
        return lambda: term(b, dy, y, x, **attrs)


def one_minus_square(b: Builder, x: Tensor) -> Tensor:
    return b.Mul(b.Sub(1, x), b.Add(1, x))


unary("Abs", lambda b, dy, y, x: b.Mul(dy, b.Sign(x)))
unary("Acos", lambda b, dy, y, x: b.Neg(b.Div(dy, b.Sqrt(one_minus_square(b, x)))))
unary("Acosh", lambda b, dy, y, x: b.Div(dy, b.Sqrt(b.Neg(one_minus_square(b, x)))))
unary("Asin", lambda b, dy, y, x: b.Div(dy, b.Sqrt(one_minus_square(b, x))))
unary("Asinh", lambda b, dy, y, x: b.Div(dy, b.Sqrt(b.Add(b.Mul(x, x), 1))))
unary("Atan", lambda b, dy, y, x: b.Div(dy, b.Add(b.Mul(x, x), 1)))
unary("Atanh", lambda b, dy, y, x: b.Div(dy, one_minus_square(b, x)))
unary("Cos", lambda b, dy, y, x: b.Neg(b.Mul(dy, b.Sin(x))))
unary("Cosh", lambda b, dy, y, x: b.Mul(dy, b.Sinh(x)))
unary("Erf", lambda b, dy, y, x: b.Mul(dy, b.Mul(b.Exp(b.Neg(b.Mul(x, x))), 2 / math.sqrt(math.pi))))
unary("Exp", lambda b, dy, y, x: b.Mul(dy, y))
unary("Expm1", lambda b, dy, y, x: b.Mul(dy, b.Exp(x)))
unary("Log", lambda b, dy, y, x: b.Div(dy, x))
unary("Log1p", lambda b, dy, y, x: b.Div(dy, b.Add(x, 1)))
unary("Neg", lambda b, dy, y, x: b.Neg(dy))
unary("Reciprocal", lambda b, dy, y, x: b.Neg(b.Mul(b.Mul(dy, y), y)))
unary("Sin", lambda b, dy, y, x: b.Mul(dy, b.Cos(x)))
unary("Sinh", lambda b, dy, y, x: b.Mul(dy, b.Cosh(x)))
unary("Sqrt", lambda b, dy, y, x: divide_or_zero(b, dy, b.Add(y, y)))
unary("Tan", lambda b, dy, y, x: b.Mul(dy, b.Add(b.Mul(y, y), 1)))
unary("Tanh", lambda b, dy, y, x: b.Mul(dy, one_minus_square(b, y)))


@gradient("Add", "Sum", broadcasts=True)
def add(b: Builder, dy: Tensor, y: Tensor, *operands: Tensor) -> Terms:
    return lambda: dy


@gradient("Mean", broadcasts=True)
def mean(b: Builder, dy: Tensor, y: Tensor, *operands: Tensor) -> Terms:
    return lambda: b.Div(dy, len(operands))


@gradient("Sub", broadcasts=True)
def sub(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: dy, lambda: b.Neg(dy)


@gradient("Mul", broadcasts=True)
def mul(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: b.Mul(dy, q), lambda: b.Mul(dy, p)


@gradient("Div", broadcasts=True)
def div(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    return lambda: b.Div(dy, q), lambda: b.Neg(b.Mul(b.Div(dy, q), y))


@gradient("Mod", broadcasts=True)
def mod(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor, *, fmod: int = 0) -> Terms:
    times = b.Round(b.Div(b.Sub(y, p), q))
    return lambda: dy, lambda: b.Where(b.IsInf(q), 0, b.Mul(dy, times))


@gradient("Pow", broadcasts=True)
def power(b: Builder, dy: Tensor, y: Tensor, base: Tensor, exponent: Tensor) -> Terms:
    def of_base() -> Tensor:
        factor = cast_like(b, exponent, base)
        return b.Mul(dy, b.Mul(factor, b.Pow(base, b.Where(b.Equal(factor, 0), 0, b.Sub(factor, 1)))))

    def of_exponent() -> Tensor:
        return cast_like(b, b.Mul(dy, b.Mul(y, b.Log(b.Where(b.Equal(base, 0), 1, base)))), exponent)

    return of_base, of_exponent


@gradient("Max", "Min", broadcasts=True)
def extreme(b: Builder, dy: Tensor, y: Tensor, *operands: Tensor) -> Terms:
    wins = [cast_like(b, b.Equal(operand, y), dy) for operand in operands]
    share = b.Div(dy, b.Max(functools.reduce(b.Add, wins), 1))
    return [functools.partial(b.Mul, share, won) for won in wins]


@gradient("Clip", broadcasts=True)
def clip(b: Builder, dy: Tensor, y: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Terms:
    raised = x if low is None else b.Max(x, low)
    uncapped = dy if high is None else b.Where(b.Greater(raised, high), 0, dy)
    return (
        lambda: uncapped if low is None else b.Where(b.Less(x, low), 0, uncapped),
        lambda: b.Where(b.Less(x, low), uncapped, 0),
        lambda: b.Where(b.Greater(raised, high), dy, 0),
    )


@gradient("Where", broadcasts=True)
def where(b: Builder, dy: Tensor, y: Tensor, condition: Tensor, p: Tensor, q: Tensor) -> Terms:
    return None, lambda: b.Where(condition, dy, 0), lambda: b.Where(condition, 0, dy)


@gradient("Cast", "CastLike", operands=[0])
def cast(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *rest: Tensor, **attrs: Any) -> Terms:
    return lambda: cast_like(b, dy, x)


@gradient("Dropout", operands=[0])
def dropout(b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, seed: int = 0) -> Term:
    return lambda: drop_again(b, node, dy)


def drop_again(b: Builder, node: Node, values: Tensor) -> Tensor:
    """Applies to `values` the mask that a Dropout node drew."""
    _, ratio, training = [*node.operands, None, None][:3]
    if training is None:
        return values
    scale = b.Reciprocal(b.Sub(1, b.Where(training, ratio or b.constant(0.5, "float32"), 0)))
    return b.Where(output_of(b, node, 1, bool), b.Mul(values, cast_like(b, scale, values)), 0)
