"""The Gelu family, and other activations with a bias folded in."""

from ...builder import Builder
from ...ir import Tensor
from .common import join, plus, rank_of
from .registry import rewrites


@rewrites("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return b.Gelu(plus(b, x, bias))


@rewrites("com.microsoft.FastGelu")
def fast_gelu(b: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return b.Gelu(plus(b, x, bias), approximate="tanh")


@rewrites("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(b, b.MatMul(x, weight), bias)


@rewrites("com.microsoft.QuickGelu")
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return b.Mul(x, b.Sigmoid(b.Mul(x, alpha)))


@rewrites("com.microsoft.BiasSplitGelu")
def bias_split_gelu(b: Builder, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = b.node("Split", [b.Add(x, bias)], 2, axis=-1, num_outputs=2)
    return b.Mul(value, b.Gelu(gate))


@rewrites("com.microsoft.BiasAdd")
def bias_add(b: Builder, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return plus(b, x, bias, skip)


def softmax_from(b: Builder, x: Tensor, axis: int) -> Tensor:
    """A softmax over all axes from `axis` on, taken together."""
    if axis in (-1, rank_of(x) - 1):
        return b.Softmax(x, axis=-1)
    return b.Reshape(b.Softmax(b.Reshape(x, join(b, b.Shape(x, end=axis), [-1])), axis=-1), b.Shape(x))
