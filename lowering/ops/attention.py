"""Attention and its position embeddings."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array
from .indexing import gather
from .numerics import widened


def split_heads(x: Array, heads: int | None) -> Array:
    """[batch, length, heads * size] as [batch, heads, length, size]. An input of rank 4 has that form already."""
    if x.ndim == 4:
        return x
    if not heads:
        raise ValueError("an input of rank 3 needs the number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    return jax.lax.collapse(x.swapaxes(1, 2), 2)


def _grouped_product(equation: str, per_query_head: Array, per_key_head: Array) -> Array:
    """A product in which each key head serves a group of query heads, without being repeated."""
    batch, heads, length, size = per_query_head.shape
    groups = per_key_head.shape[1]
    if heads % groups:
        raise ValueError(f"{heads} query heads cannot be shared out among {groups} key heads")
    product = jnp.einsum(equation, per_query_head.reshape(batch, groups, heads // groups * length, size), per_key_head)
    return product.reshape(batch, heads, length, product.shape[-1])


def _masked(scores: Array, mask: Array) -> Array:
    """The scores under a boolean or an additive mask. Keys beyond the mask's end are masked."""
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, scores.shape[-1] - mask.shape[-1])]
    if mask.dtype == bool:
        return jnp.where(jnp.pad(mask, widths), scores, -np.inf)
    return scores + jnp.pad(mask.astype(scores.dtype), widths, constant_values=-np.inf)


def _probabilities(scores: Array) -> Array:
    """A softmax that gives zeros for a row with every key masked."""
    peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-np.inf))
    weights = jnp.exp(scores - jnp.where(peak == -np.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


@lowers("Attention")
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    past_key: Array = None,
    past_value: Array = None,
    key_counts: Array = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    opset: int = 24,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Array, ...]:
    q, k, v = split_heads(query, q_num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    first_query: Array = 0
    if past_key is not None:
        k, v, first_query = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2), past_key.shape[2]
    elif key_counts is not None:
        first_query = key_counts.reshape(-1, 1, 1, 1) - q.shape[2]

    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    half = math.sqrt(abs(scale))  # scaling both sides first keeps a float16 product from overflowing
    raw = _grouped_product("bhqd,bhkd->bhqk", q * math.copysign(half, scale), k * half)
    capped = softcap * jnp.tanh(raw / softcap) if softcap > 0 else raw

    scores = capped
    if mask is not None:
        broadcasts = not mask.ndim or (opset < 24 and mask.shape[-1] == 1)
        scores = _masked(scores, jnp.broadcast_to(mask, (*mask.shape[:-1], k.shape[2])) if broadcasts else mask)
    keys = jnp.arange(k.shape[2])
    ahead = keys - (jnp.arange(q.shape[2])[:, None] + first_query)
    if is_causal or right_window_size >= 0:
        scores = _masked(scores, ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        scores = _masked(scores, -ahead <= left_window_size)
    if key_counts is not None:
        scores = _masked(scores, keys < key_counts.reshape(-1, 1, 1, 1))

    precise = scores if softmax_precision is None else scores.astype(dtypes.from_onnx(softmax_precision))
    weights = _probabilities(precise).astype(q.dtype)
    y = _grouped_product("bhqk,bhkd->bhqd", weights, v).astype(q.dtype)
    return merge_heads(y) if query.ndim == 3 else y, k, v, (raw, capped, scores, weights)[qk_matmul_output_mode]


@lowers("ai.onnx.preview.FlexAttention")
def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    prob_mod: Callable[[Array], list[Array]] | None = None,
    scale: float | None = None,
    score_mod: Callable[[Array], list[Array]] | None = None,
    softmax_precision: int | None = None,
) -> Array:
    """ONNX's function body cannot hold subgraphs that capture weights."""
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    scores = _grouped_product("bhqd,bhkd->bhqk", widened(query), widened(key)) * scale
    scores = scores if softmax_precision is None else scores.astype(dtypes.from_onnx(softmax_precision))
    weights = jax.nn.softmax(score_mod(scores)[0] if score_mod else scores)
    return _grouped_product("bhqk,bhkd->bhqd", prob_mod(weights)[0] if prob_mod else weights, value).astype(query.dtype)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads)
    half = (rotary_embedding_dim or heads.shape[-1]) // 2
    if positions is not None:
        cos, sin = gather(jnp, cos, positions), gather(jnp, sin, positions)
    cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
    pair_axis = -1 if interleaved else -2
    pairs = heads[..., : 2 * half].reshape(*heads.shape[:3], *((half, 2) if interleaved else (2, half)))
    real, imaginary = jnp.unstack(pairs, axis=pair_axis)
    turned = jnp.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], pair_axis)
    y = jnp.concatenate([jax.lax.collapse(turned, 3), heads[..., 2 * half :]], -1)
    return merge_heads(y) if x.ndim == 3 else y
