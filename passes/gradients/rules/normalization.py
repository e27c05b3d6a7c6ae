"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from ....graph import Builder, Tensor
from ..broadcasting import unbroadcast
from ..registry import NotPortable, Terms, gradient
from ..values import cast_like
from .common import divide_or_zero, per_channel, rank_of, reshape_like, sum_per_channel

_MAX_UNROLLED_CHANNELS = 1024


class Standardized:
    """`x` with unit variance over `axes`, and with zero mean if it is `centered`."""

    def __init__(self, b: Builder, x: Tensor, axes: Sequence[int], epsilon: float, centered: bool = True) -> None:
        self._b, self._axes, self._centered = b, list(axes), centered
        deviations = b.Sub(x, self._mean(x)) if centered else x
        self._inverse = b.Reciprocal(b.Sqrt(b.Add(self._mean(b.Mul(deviations, deviations)), epsilon)))
        self.values = b.Mul(deviations, self._inverse)

    def _mean(self, x: Tensor) -> Tensor:
        return self._b.ReduceMean(x, self._axes)

    def pull_back(self, cotangent: Tensor) -> Tensor:
        b = self._b
        projection = b.Mul(self.values, self._mean(b.Mul(cotangent, self.values)))
        if self._centered:
            projection = b.Add(projection, self._mean(cotangent))
        return b.Mul(b.Sub(cotangent, projection), self._inverse)


def _over_last_axes(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, attrs: Any, centered: bool
) -> Terms:
    axis = attrs.get("axis", -1)
    normal = Standardized(b, x, range(axis if axis < 0 else axis - rank_of(x), 0), attrs.get("epsilon", 1e-5), centered)
    return (
        lambda: normal.pull_back(_like(b, b.Mul(dy, scale), x)),
        lambda: unbroadcast(b, b.Mul(dy, _like(b, normal.values, dy)), scale, y),
        bias and (lambda: unbroadcast(b, dy, bias, y)),
    )


def _like(b: Builder, values: Tensor, tensor: Tensor) -> Tensor:
    """Some normalizations let their parameters have another type than their input."""
    return values if tensor.dtype is None else cast_like(b, values, tensor)


@gradient("LayerNormalization", wide=True)
def layer_normalization(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None = None, **attrs: Any
) -> Terms:
    return _over_last_axes(b, dy, y, x, scale, bias, attrs, centered=True)


@gradient("RMSNormalization", wide=True)
def rms_normalization(b: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, **attrs: Any) -> Terms:
    return _over_last_axes(b, dy, y, x, scale, None, attrs, centered=False)


@gradient("InstanceNormalization", "GroupNormalization", wide=True)
def group_normalization(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, **attrs: Any
) -> Terms:
    channels, groups = [0, 0, -1], [0, attrs.get("num_groups", 0), -1]
    normal = Standardized(b, b.Reshape(x, groups), [2], epsilon)
    rows = b.Reshape(dy, channels)
    return (
        lambda: reshape_like(b, normal.pull_back(b.Reshape(b.Mul(rows, per_channel(b, scale, 3)), groups)), x),
        lambda: sum_per_channel(b, b.Mul(rows, b.Reshape(normal.values, b.Shape(rows))), 3),
        lambda: sum_per_channel(b, rows, 3),
    )


@gradient("BatchNormalization", wide=True)
def batch_normalization(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Terms:
    rank = rank_of(x)
    scale, mean, variance = (_like(b, tensor, x) for tensor in (scale, mean, variance))
    total = sum_per_channel(b, dy, rank)
    if training_mode:
        normal = Standardized(b, x, [0, *range(2, rank)], epsilon)
        return (
            lambda: b.Mul(normal.pull_back(dy), per_channel(b, scale, rank)),
            lambda: sum_per_channel(b, b.Mul(dy, normal.values), rank),
            lambda: total,
            lambda: b.Mul(total, 0),
            lambda: b.Mul(total, 0),
        )
    inverse = b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))
    gain = b.Mul(scale, inverse)
    of_scale = b.Mul(sum_per_channel(b, b.Mul(dy, b.Sub(x, per_channel(b, mean, rank))), rank), inverse)
    return (
        lambda: b.Mul(dy, per_channel(b, gain, rank)),
        lambda: of_scale,
        lambda: total,
        lambda: b.Neg(b.Mul(total, gain)),
        lambda: b.Mul(b.Mul(of_scale, b.Mul(gain, inverse)), -0.5),
    )


@gradient("LpNormalization", wide=True)
def lp_normalization(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, axis: int = -1, p: int = 2) -> Terms:
    (norm,) = b.node(f"ReduceL{p}", [x, [axis]])
    along = b.Mul(y if p == 2 else b.Sign(x), b.ReduceSum(b.Mul(dy, y), [axis]))
    return lambda: divide_or_zero(b, b.Sub(dy, along), norm)


@gradient("LRN", wide=True)
def local_response_normalization(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Terms:
    if size > _MAX_UNROLLED_CHANNELS:
        raise NotPortable

    def nearby(values: Tensor, before: int) -> Tensor:
        padded = b.Pad(values, [before, size - 1 - before], None, [1])
        return b.Sum(*(b.Slice(padded, [k], [k + 1 - size or 2**62], [1]) for k in range(size)))

    base = b.Add(b.Mul(nearby(b.Mul(x, x), (size - 1) // 2), alpha / size), bias)
    through_base = b.Mul(b.Mul(x, 2 * alpha * beta / size), nearby(b.Div(b.Mul(dy, y), base), size // 2))
    return lambda: b.Sub(b.Mul(dy, b.Pow(base, b.like(-beta, base))), through_base)
