"""Attention with one key and value head for each query head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from ... import attention as op
from ...builder import Builder
from ...ir import Tensor
from .common import dtype_of, merge_heads, plus, positions, rank_of, size_of, split_heads
from .quantized import integer_product
from .registry import Results, refuse, rewrites


@rewrites("com.microsoft.Attention")
def attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attrs: Any,
) -> Results:
    return _self_attention(b, plus(b, b.MatMul(x, weights), bias), mask, past, attention_bias, **attrs)


@rewrites("com.microsoft.QAttention")
def quantized_attention(
    b: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attrs: Any,
) -> Results:
    projected = integer_product(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(b, projected, mask, past, None, **attrs)


def _self_attention(
    b: Builder,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    **others: Any,
) -> Results:
    for name, value in others.items():
        refuse(f"{name}={value}", value)
    parts = b.node("Split", [projected, qkv_hidden_sizes], 3, axis=2, num_outputs=None if qkv_hidden_sizes else 3)
    q, k, v = (split_heads(b, part, num_heads) for part in parts)
    pasts = [past and b.Gather(past, index) for index in (0, 1)]
    y, k, v = _attend(b, q, k, v, pasts, mask, bias, unidirectional, scale, mask_filter_value)
    return y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)


@rewrites("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Results:
    def unpacked(packed: Tensor, count: int) -> list[Tensor]:
        refuse(f"packed inputs of rank {rank_of(packed)}", rank_of(packed) != 5)
        return [b.Reshape(b.Gather(packed, index, axis=3), [0, 0, -1]) for index in range(count)]

    has_heads = key is not None and value is not None and rank_of(key) == 4
    if key is None:
        query, key, value = unpacked(query, 3)
    elif value is None:
        key, value = unpacked(key, 2)
    biases: list[Tensor | None] = [None] * 3
    if bias is not None:
        width = size_of(b, query, 2)
        bounds = [[0], width, b.Mul(width, 2), b.Shape(bias)]
        biases = [b.Slice(bias, bounds[part], bounds[part + 1]) for part in range(3)]
    q = split_heads(b, plus(b, query, biases[0]), num_heads)
    if not has_heads:  # otherwise they come from a cache, with their biases in
        key, value = (split_heads(b, plus(b, x, term), num_heads) for x, term in zip((key, value), biases[1:]))
    pasts = [past_key, past_value]
    return _attend(b, q, key, value, pasts, mask, attention_bias, unidirectional, scale, mask_filter_value)


def _attend(
    b: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pasts: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
    is_causal: int,
    scale: float,
    filter_value: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the keys and values with their past before them."""
    k, v = (x if past is None else b.Concat(past, x, axis=2) for past, x in zip(pasts, (k, v)))
    keys, term, earlier = positions(b, size_of(b, k, 2)), None, None
    if mask is not None:
        filtered = b.like(max(filter_value, lowest(q)), q)
        term = b.Where(_visible(b, mask, keys, size_of(b, q, 0)), b.like(0, q), filtered)
    if is_causal:
        count = size_of(b, q, 2)
        queries = b.Unsqueeze(positions(b, count), [1])
        earlier = b.LessOrEqual(keys, plus(b, queries, pasts[0] and size_of(b, pasts[0], 2)))
        earlier = b.Or(earlier, b.Equal(queries, b.Sub(count, 1)))  # onnxruntime lets the last query see every key
    scores = masked_scores(b, op.Operands(q, k, v, bias, term), op.Settings(scale or None), earlier)
    return merge_heads(b, b.MatMul(b.cast(b.Softmax(scores, axis=-1), dtype_of(v)), v)), k, v


def masked_scores(b: Builder, x: op.Operands, settings: op.Settings, visible: Tensor | None) -> Tensor:
    """The attention op's scores, with the lowest number for a key that is not `visible`."""
    scores = op.scores(b, x, replace(settings, wide=int(dtype_of(x.q) == np.float16)))[-1]
    return scores if visible is None else b.Where(visible, scores, lowest(x.q))


def _visible(b: Builder, mask: Tensor, keys: Tensor, batch: Tensor) -> Tensor:
    """Which keys a mask in any of its forms shows, to broadcast against [batch, heads, queries, keys]."""
    refuse(f"a mask of rank {rank_of(mask)}", rank_of(mask) not in (1, 2, 3))
    if mask.rank != 1:
        return b.Unsqueeze(b.Greater(mask, 0), [1, 2] if mask.rank == 2 else [1])
    # Each row's end. If there are two numbers for each row, the starts follow.
    bounds, twice = b.cast(mask, np.int64), b.Mul(batch, 2)
    starts = b.Where(b.Equal(b.Shape(mask), twice), b.Slice(bounds, b.Neg(batch), b.Shape(mask)), 0)
    starts, ends = (b.Unsqueeze(x, [1, 2, 3]) for x in (starts, b.Slice(bounds, [0], batch)))
    return b.And(b.GreaterOrEqual(keys, starts), b.Less(keys, ends))


def lowest(like: Tensor) -> float:
    return float(ml_dtypes.finfo(dtype_of(like)).min)
