"""Quantization. Rounding has no slope, so only the scale of a dequantized tensor has a gradient."""

from typing import Any

from ....graph import Builder, Tensor
from ..broadcasting import unbroadcast
from ..registry import NotPortable, Terms, gradient, zero_gradient
from .common import rank_of

zero_gradient("QuantizeLinear", "QLinearConv", "QLinearMatMul")


@gradient("DequantizeLinear", operands=[1], wide=True)
def dequantize(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: Any
) -> Terms:
    if attrs.get("block_size"):
        raise NotPortable
    axis = attrs.get("axis", 1)
    levels = b.DequantizeLinear(x, b.Expand(b.constant(1, "float32"), b.shape(scale)), zero, axis=axis)
    products = b.Mul(dy, b.CastLike(levels, dy))
    if rank_of(scale) == 0 or scale.dims == (1,):
        return lambda: unbroadcast(b, products, scale, y)
    others = [k for k in range(rank_of(x)) if k != axis % rank_of(x)]
    return lambda: b.ReduceSum(products, others, keepdims=0) if others else products
