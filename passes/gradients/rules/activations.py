"""Activations."""

import math

from ....graph import Builder, Tensor
from ..registry import Terms, gradient
from .elementwise import one_minus_square, unary


def _above(b: Builder, x: Tensor, threshold: float, dy: Tensor, otherwise: Tensor | float = 0) -> Tensor:
    return b.Where(b.Greater(x, threshold), dy, otherwise)


def _exponential(b: Builder, dy: Tensor, x: Tensor, alpha: float) -> Tensor:
    return _above(b, x, 0, dy, b.Mul(dy, b.Mul(b.Exp(b.Min(x, 0)), alpha)))


def _selu(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    alpha: float = 1.67326319217681884765625,
    gamma: float = 1.05070102214813232421875,
) -> Tensor:
    return _exponential(b, b.Mul(dy, gamma), x, alpha)


def _hard_sigmoid(b: Builder, dy: Tensor, y: Tensor, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.Where(b.And(b.Greater(y, 0), b.Less(y, 1)), b.Mul(dy, alpha), 0)


def _hard_swish(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _above(b, x, -3, b.Where(b.Less(x, 3), b.Mul(dy, b.Add(b.Div(x, 3), 0.5)), dy))


def _mish(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    gate = b.Tanh(b.Softplus(x))
    return b.Mul(dy, b.Add(gate, b.Mul(b.Mul(x, b.Sigmoid(x)), one_minus_square(b, gate))))


def _softsign(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    denominator = b.Add(b.Abs(x), 1)
    return b.Div(dy, b.Mul(denominator, denominator))


def _swish(b: Builder, dy: Tensor, y: Tensor, x: Tensor, alpha: float = 1.0) -> Tensor:
    gate = b.Sigmoid(b.Mul(x, alpha))
    return b.Mul(dy, b.Add(gate, b.Mul(b.Mul(y, alpha), b.Sub(1, gate))))


def _gelu(b: Builder, dy: Tensor, y: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = b.Mul(x, x)
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        sigmoidal = b.Tanh(b.Mul(x, b.Add(b.Mul(square, 0.044715 * scale), scale)))
        slope = b.Mul(one_minus_square(b, sigmoidal), b.Add(b.Mul(square, 3 * 0.044715 * scale), scale))
    else:
        sigmoidal = b.Erf(b.Mul(x, math.sqrt(0.5)))
        slope = b.Mul(b.Exp(b.Mul(square, -0.5)), math.sqrt(2 / math.pi))
    return b.Mul(dy, b.Mul(b.Add(b.Add(sigmoidal, 1), b.Mul(x, slope)), 0.5))


unary("Celu", lambda b, dy, y, x, alpha=1.0: _above(b, x, 0, dy, b.Mul(dy, b.Exp(b.Div(b.Min(x, 0), alpha)))))
unary("Elu", lambda b, dy, y, x, alpha=1.0: _exponential(b, dy, x, alpha))
unary("Gelu", _gelu)
unary("HardSigmoid", _hard_sigmoid)
unary("HardSwish", _hard_swish)
unary("LeakyRelu", lambda b, dy, y, x, alpha=0.01: _above(b, x, 0, dy, b.Mul(dy, alpha)))
unary("Mish", _mish)
unary("Relu", lambda b, dy, y, x: _above(b, y, 0, dy))
unary("Selu", _selu)
unary("Shrink", lambda b, dy, y, x, bias=0.0, lambd=0.5: _above(b, b.Abs(x), lambd, dy))
unary("Sigmoid", lambda b, dy, y, x: b.Mul(dy, b.Mul(y, b.Sub(1, y))))
unary("Softplus", lambda b, dy, y, x: b.Mul(dy, b.Sigmoid(x)))
unary("Softsign", _softsign)
unary("Swish", _swish)
unary("ThresholdedRelu", lambda b, dy, y, x, alpha=1.0: _above(b, x, alpha, dy))


@gradient("PRelu", broadcasts=True)
def prelu(b: Builder, dy: Tensor, y: Tensor, x: Tensor, slope: Tensor) -> Terms:
    return lambda: _above(b, x, 0, dy, b.Mul(dy, slope)), lambda: b.Where(b.Greater(x, 0), 0, b.Mul(dy, x))


@gradient("Softmax", broadcasts=True, wide=True)
def softmax(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Terms:
    return lambda: b.Mul(y, b.Sub(dy, b.ReduceSum(b.Mul(dy, y), [axis])))


@gradient("LogSoftmax", wide=True)
def log_softmax(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Terms:
    return lambda: through_log_softmax(b, dy, y, axis)


def through_log_softmax(b: Builder, dy: Tensor, y: Tensor, axis: int) -> Tensor:
    return b.Sub(dy, b.Mul(b.Exp(y), b.ReduceSum(dy, [axis])))
