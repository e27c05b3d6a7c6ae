"""Attention with subgraphs of its own, and position embeddings."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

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
