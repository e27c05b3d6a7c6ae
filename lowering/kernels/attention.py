"""The kernels that FuseAttention emits: cuDNN's flash attention where it applies, and plain XLA elsewhere."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Node
from ...graph.attention import DIFFERENTIATED, MASKED
from .. import compat
from ..ops.numerics import widened
from ..registry import lowers
from ..tracing.context import Array, current

_MAX_CUDNN_HEAD_SIZE = 128  # Hopper takes 256, but earlier cards do not


@lowers("suture.FusedAttention")
def fused_attention(q: Array, k: Array, v: Array, *masks: Array, node: Node, guarded: int = 0) -> Array:
    is_training = DIFFERENTIATED in node.metadata
    attend = _attention(q, k, v, *masks, guarded=guarded, is_training=is_training)
    # The backward node traces the same call, and XLA merges the two only if both keep the residuals.
    return jax.vjp(attend, q, k, v)[0] if is_training else attend(q, k, v)


@lowers("suture.FusedAttentionGrad")
def fused_attention_gradient(dy: Array, q: Array, k: Array, v: Array, *masks: Array, guarded: int = 0) -> Array:
    return jax.vjp(_attention(q, k, v, *masks, guarded=guarded, is_training=True), q, k, v)[1](dy)


def _attention(
    q: Array,
    k: Array,
    v: Array,
    scale: Array = None,
    bias: Array = None,
    keep: Array = None,
    fill: Array = None,
    *,
    guarded: int,
    is_training: bool,
) -> Callable[[Array, Array, Array], Array]:
    is_masked = bias is not None or keep is not None
    implementation = cudnn_attention if suits_cudnn(q, k, v, is_masked and is_training) else plain_attention
    return functools.partial(implementation, scale=scale, bias=bias, keep=keep, fill=fill, guarded=guarded)


def plain_attention(
    q: Array, k: Array, v: Array, *, scale: Array, bias: Array, keep: Array, fill: Array, guarded: int
) -> Array:
    if scale is not None and q.dtype == np.float16:  # whose unscaled product could overflow
        q, scale = q * scale.astype(q.dtype), None
    scores = widened(jnp.einsum("...qd,...kd->...qk", q, k))
    if scale is not None:
        scores = scores * scale.astype(scores.dtype)
    if keep is not None:
        scores = jnp.where(keep, scores, fill.astype(scores.dtype))
    if bias is not None:
        scores = scores + bias.astype(scores.dtype)
    return jnp.matmul(_softmax(scores, bool(guarded), v.dtype), v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _softmax(scores: Array, guarded: bool, dtype: np.dtype) -> Array:
    """With a derivative that needs only the result, and that is zero in a row which the guard has cleared."""
    weights = jax.nn.softmax(scores)
    return (jnp.where(jnp.isnan(weights), 0, weights) if guarded else weights).astype(dtype)


@_softmax.defjvp
def _softmax_jvp(guarded: bool, dtype: np.dtype, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weights = _softmax(*primals, guarded, dtype)
    wide, (change,) = widened(weights), tangents
    return weights, (wide * (change - (wide * change).sum(-1, keepdims=True))).astype(dtype)


def suits_cudnn(q: Array, k: Array, v: Array, needs_even_lengths: bool) -> bool:
    size = q.shape[-1]
    return (
        current().target.has_cudnn_attention
        and q.dtype.name in ("float16", "bfloat16")
        and q.ndim in (3, 4)
        and size == v.shape[-1] <= _MAX_CUDNN_HEAD_SIZE
        and size % 8 == 0
        and min(q.shape[-2], k.shape[-2]) > 1
        and not (needs_even_lengths and (q.shape[-2] % 2 or k.shape[-2] % 2))
    )


def cudnn_attention(
    q: Array, k: Array, v: Array, *, scale: Array, bias: Array, keep: Array, fill: Array, guarded: int
) -> Array:
    """cuDNN is never shown a row with every key masked, which it would turn into NaN or a wrong gradient."""
    factor = jnp.float32(1) if scale is None else widened(scale)
    if keep is not None:
        hidden = jnp.where(keep, 0, widened(fill))
        bias = hidden if bias is None else hidden + widened(bias)
    if bias is None:
        return _flash_attention((q * factor).astype(q.dtype), k, v, None)
    bias = widened(bias).reshape((1,) * (q.ndim - bias.ndim) + bias.shape)
    peak = bias.max(-1, keepdims=True)
    is_empty = peak == -np.inf
    shifted = jnp.where(is_empty, 0, jnp.maximum(jnp.subtract(bias, peak), MASKED / 2)).astype(q.dtype)
    # A finite mask over a whole row swallows the scores, and the model weighs its keys equally.
    y = _flash_attention((q * jnp.where(peak <= MASKED, 0, factor)).astype(q.dtype), k, v, shifted)
    return jnp.where(is_empty, 0 if guarded else math.nan, y)


def _flash_attention(q: Array, k: Array, v: Array, bias: Array) -> Array:
    if q.ndim == 3:
        return _flash_attention(q[:, None], k[:, None], v[:, None], None if bias is None else bias[:, None])[:, 0]
    if bias is not None:
        bias = jnp.broadcast_to(bias, (*bias.shape[:2], q.shape[2], k.shape[2]))
    # The swaps cancel the exporter's own, so that cuDNN reads the projections where they lie.
    return compat.cudnn_attention(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), bias).swapaxes(1, 2)
