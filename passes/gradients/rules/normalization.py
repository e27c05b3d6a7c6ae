"""Normalizations."""

from ....graph import Builder, Tensor
from ..broadcasting import unbroadcast
from ..registry import Terms, gradient
from .common import rank_of


@gradient("LayerNormalization")
def layer_normalization(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Terms:
    axes = list(range(axis if axis < 0 else axis - rank_of(x), 0))
    centered = b.Sub(x, b.ReduceMean(x, axes))
    inverse_deviation = b.Reciprocal(b.Sqrt(b.Add(b.ReduceMean(b.Mul(centered, centered), axes), epsilon)))
    normal = b.Mul(centered, inverse_deviation)

    def of_x() -> Tensor:
        scaled = b.Mul(dy, scale)
        projection = b.Add(b.ReduceMean(scaled, axes), b.Mul(normal, b.ReduceMean(b.Mul(scaled, normal), axes)))
        return b.Mul(b.Sub(scaled, projection), inverse_deviation)

    return of_x, lambda: unbroadcast(b, b.Mul(dy, normal), scale, y), bias and (lambda: unbroadcast(b, dy, bias, y))
