"""Activations."""

import math

from ....graph import Builder, Tensor
from ..registry import Terms, gradient


@gradient("Relu")
def relu(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: b.Where(b.Greater(y, 0), dy, 0)


@gradient("Gelu")
def gelu(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, approximate: str = "none") -> Terms:
    square = b.Mul(x, x)
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        sigmoidal = b.Tanh(b.Mul(x, b.Add(b.Mul(square, 0.044715 * scale), scale)))
        slope = b.Mul(b.Sub(1, b.Mul(sigmoidal, sigmoidal)), b.Add(b.Mul(square, 3 * 0.044715 * scale), scale))
    else:
        sigmoidal = b.Erf(b.Mul(x, math.sqrt(0.5)))
        slope = b.Mul(b.Exp(b.Mul(square, -0.5)), math.sqrt(2 / math.pi))
    return lambda: b.Mul(dy, b.Mul(b.Add(b.Add(sigmoidal, 1), b.Mul(x, slope)), 0.5))


@gradient("Softmax")
def softmax(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1) -> Terms:
    return lambda: b.Mul(y, b.Sub(dy, b.ReduceSum(b.Mul(dy, y), [axis])))
