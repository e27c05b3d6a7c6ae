"""The one attention op, in standard ONNX. Every form is raised to it, and its gradient and lowerings agree with this.

    dropout(softmax(where(keep, cap(scale * q @ k.T) + bias, 0) + mask)) @ v

A cache is joined to `k` and `v` beforehand. The body for float32 also holds once `q`, `k` and `v` are narrowed.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from . import dtypes
from .builder import Builder
from .ir import Tensor

ATTENTION = "suture.FusedAttention"
# A score this low has no weight in any float type. It is about float16's lowest value.
MASKED = -6e4


class Operands(NamedTuple):
    """The op's inputs, as tensors or arrays. `bias`, `mask` and `keep` broadcast to [batch, heads, queries, keys].

    Attributes:
        q: [batch, heads, queries, size].
        k: [batch, groups, keys, size]. Each group serves a run of heads.
        v: [batch, groups, keys, any size].
        bias: A learned term.
        mask: A term that follows from the model's inputs. A boolean one tells which keys are visible instead.
        keep: False only where the mask hides a key, and replaces its score.
        lengths: [batch]; the keys from there on are hidden. It and a boolean mask leave every query some key.
        segments: [batch, keys]; which sequence each key belongs to, where a boolean mask keeps several apart.
        ratio: That of a Dropout on the weights.
        training: Its mode.
    """

    q: Any
    k: Any
    v: Any
    bias: Any = None
    mask: Any = None
    keep: Any = None
    lengths: Any = None
    segments: Any = None
    ratio: Any = None
    training: Any = None


@dataclass(frozen=True)
class Settings:
    """The op's attributes.

    Attributes:
        scale: By default one over the root of the size.
        softcap: The bound of a tanh on the scores.
        grouped: Whether there may be fewer groups than heads.
        causal: Query i sees no key after the i-th.
        window: Nor does it see more than this many.
        guard: Which weights become zero: those that are "nan", or those of a query whose keys are all at -inf, "empty".
        wide: Whether neither the scores nor the weights may be rounded to the operands' 16 bits in memory.
    """

    scale: float | None = None
    softcap: float | None = None
    grouped: int | None = None
    causal: int | None = None
    window: int | None = None
    guard: str | None = None
    wide: int | None = None
    seed: int | None = None

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def attend(b: Builder, x: Operands, settings: Settings) -> Tensor:
    """Adds the op. Its further outputs, the weights before and after dropout, are left for a gradient to ask for."""
    (y,) = b.kernel("FusedAttention", body, given(x), **settings.attrs)
    y.dtype = x.q.dtype
    return y


def given(x: Operands) -> list[Any]:
    return list(x[: max(position for position, operand in enumerate(x) if operand is not None) + 1])


def body(b: Builder, *operands: Tensor | None, **attrs: Any) -> list[Tensor]:
    x, settings = Operands(*operands), Settings(**attrs)
    v = widened(b, x.v, x.q) if settings.wide else x.v
    weights = dropped = b.CastLike(softmax(b, scores(b, x, settings)[-1], settings), v)
    if x.training is not None:
        dropped = b.Dropout(weights, x.ratio, x.training, seed=settings.seed)
    return [b.CastLike(product(b, dropped, v, settings), x.q), b.CastLike(weights, x.v), b.CastLike(dropped, x.v)]


def scores(b: Builder, x: Operands, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """The scores in at least float32: as they come, once capped, and once masked."""
    q, k = (widened(b, each, x.q) if settings.wide else each for each in (x.q, x.k))
    # Scaling first keeps a float16 product from overflowing.
    raw = widened(b, product(b, b.Mul(q, b.CastLike(scale(b, q, settings), q)), swapped(b, k), settings), x.q)
    total = capped = b.Mul(b.Tanh(b.Div(raw, settings.softcap)), settings.softcap) if settings.softcap else raw
    if x.bias is not None:
        total = b.Add(total, widened(b, x.bias, x.q))
    if x.keep is not None:
        total = b.Where(x.keep, total, 0)
    shown = _shown(b, x, settings)
    if x.mask is not None and x.mask.dtype == bool:
        shown.append(x.mask)
    elif x.mask is not None:
        total = b.Add(total, widened(b, x.mask, x.q))
    for condition in shown:
        total = b.Where(condition, total, -np.inf)
    return raw, capped, total


def _shown(b: Builder, x: Operands, settings: Settings) -> list[Tensor]:
    if not settings.causal and x.lengths is None:
        return []
    queries, keys = (b.Range(0, b.Gather(b.Shape(tensor), 2), 1) for tensor in (x.q, x.k))
    behind = b.Sub(b.Unsqueeze(queries, [1]), keys) if settings.causal else None
    return [
        *([b.GreaterOrEqual(behind, 0)] if settings.causal else []),
        *([b.Less(behind, settings.window)] if settings.window else []),
        *([] if x.lengths is None else [b.Less(keys, b.Unsqueeze(b.cast(x.lengths, np.int64), [1, 2, 3]))]),
    ]


def softmax(b: Builder, total: Tensor, settings: Settings) -> Tensor:
    if settings.guard == "empty":
        is_empty = b.Equal(b.ReduceMax(total, [-1]), -np.inf)
        return b.Where(is_empty, 0, b.Softmax(b.Where(is_empty, 0, total), axis=-1))
    weights = b.Softmax(total, axis=-1)
    return b.Where(b.IsNaN(weights), 0, weights) if settings.guard else weights


def scale(b: Builder, q: Tensor, settings: Settings) -> Tensor:
    if settings.scale is not None:
        return b.constant(settings.scale, _wide_type(q))
    return b.Reciprocal(b.Sqrt(widened(b, b.Gather(b.Shape(q), 3), q)))


def product(b: Builder, of_heads: Tensor, of_groups: Tensor, settings: Settings) -> Tensor:
    """Multiplies each head's matrix by its group's, without repeating those."""
    if not settings.grouped:
        return b.MatMul(of_heads, of_groups)
    result = b.MatMul(by_group(b, of_heads, of_groups), b.Unsqueeze(of_groups, [2]))
    return b.Reshape(result, b.Concat(b.Shape(of_heads, end=3), b.Shape(of_groups, start=3), axis=0), allowzero=1)


def by_group(b: Builder, of_heads: Tensor, of_groups: Tensor) -> Tensor:
    """[batch, heads, ...] as [batch, groups, heads in a group, ...]."""
    each = b.Div(b.Shape(of_heads, start=1, end=2), b.Shape(of_groups, start=1, end=2))
    return b.Reshape(
        of_heads, b.Concat(b.Shape(of_groups, end=2), each, b.Shape(of_heads, start=2), axis=0), allowzero=1
    )


def widened(b: Builder, x: Tensor, q: Tensor) -> Tensor:
    return b.Cast(x, to=dtypes.to_onnx(_wide_type(q)))


def _wide_type(q: Tensor) -> type:
    return np.float64 if q.dtype == np.float64 else np.float32


def swapped(b: Builder, x: Tensor) -> Tensor:
    return b.Transpose(x, perm=[0, 1, 3, 2])


def swap_last_axes(b: Builder, x: Tensor, rank: int | None) -> Tensor:
    assert rank is not None
    return b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
