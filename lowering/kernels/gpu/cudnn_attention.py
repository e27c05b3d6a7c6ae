"""Attention in 16 bits as one cuDNN call, and its gradient as another."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....graph import Node, Tensor, dtypes
from ....graph.attention import ATTENTION, MASKED, Operands, Settings
from ...compat import cudnn
from ...ops.numerics import widened
from ...registry import lowers
from ...tracing.context import Array, current
from ..attention import is_differentiated, kept_apart

_MAX_HEAD_SIZE = 128  # Hopper takes 256, but earlier cards do not


def _suits(x: Operands, settings: Settings, is_training: bool) -> bool:
    (*_, queries, size), keys = x.q.shape, x.k.shape[2]
    return (
        x.q.dtype.name in current().target.fused_attention_types
        and x.q.dtype == x.v.dtype
        and size == x.v.shape[-1] <= _MAX_HEAD_SIZE
        and size % 8 == 0
        and x.q.size > 0
        and min(queries, keys) > 1
        and x.training is None  # JAX gives cuDNN's dropout a constant seed
        and not settings.softcap
        and not (is_training and _needs_table(x, settings) and (queries % 2 or keys % 2))
    )


def _needs_table(x: Operands, settings: Settings) -> bool:
    return x.bias is not None or x.mask is not None or bool(settings.causal and x.q.shape[2] != x.k.shape[2])


def _forward_suits(*operands: Array, **attrs: Any) -> bool:
    """cuDNN has no weights to give, so only a gradient that also goes to cuDNN may have asked for them."""
    trace = current()
    node = trace.node
    readers = {reader.kind for tensor in node.outputs[1:] for reader in tensor.outputs}
    is_under_jax = trace.target.is_callers or any(outer.kind == "suture.Vjp" for outer in trace.nesting)
    if is_under_jax and _may_have_gradient(node.inputs[3:5]):  # of which cuDNN is not asked for any
        return False
    is_training = is_under_jax or is_differentiated(node)
    return _suits(Operands(*operands), Settings(**attrs), is_training) and readers <= {f"{ATTENTION}Grad"}


def _may_have_gradient(tensors: Sequence[Tensor]) -> bool:
    """Whether they follow from a float weight or input, and not from integers and constants alone."""
    pending = {tensor: None for tensor in tensors if tensor.name}
    seen = set(pending)
    while pending:
        tensor = pending.popitem()[0]
        if tensor.dtype is None or dtypes.is_float(tensor.dtype):
            if tensor.producer is None:
                return True
            pending |= dict.fromkeys(each for each in tensor.producer.reads() if each not in seen)
            seen.update(pending)
    return False


def _backward_suits(dy: Array, weights: Array, *operands: Array, **attrs: Any) -> bool:
    return _suits(Operands(*operands), Settings(**attrs), is_training=True)


@lowers(ATTENTION, platform="gpu", when=_forward_suits)
def forward(*operands: Array, node: Node, interpreter: Any, **attrs: Any) -> tuple[Array, ...]:
    x = kept_apart(Operands(*operands), node, bounds_keys=True)
    attend = _attention(x, Settings(**attrs))
    if not is_differentiated(node):
        return (attend(x.q, x.k, x.v),)
    if not any(tensor.outputs for tensor in node.outputs[1:]):  # the gradient reads a recomputed copy's weights
        return attend(x.q, x.k, x.v), *interpreter.lower_body(node, operands)[1:]
    unread = jnp.full((*x.q.shape[:3], x.k.shape[2]), np.nan, x.v.dtype)
    # The backward node traces the same call, and XLA merges the two only if both keep the residuals.
    return jax.vjp(attend, x.q, x.k, x.v)[0], unread, unread


@lowers(f"{ATTENTION}Grad", platform="gpu", when=_backward_suits)
def backward(dy: Array, weights: Array, *operands: Array, **attrs: Any) -> tuple[Array, ...]:
    x = Operands(*operands)
    dq, dk, dv = jax.vjp(_attention(x, Settings(**attrs)), x.q, x.k, x.v)[1](dy)
    if x.lengths is None:
        return dq, dk, dv
    is_written = (jnp.arange(dk.shape[2]) < x.lengths[:, None])[:, None, :, None]  # cuDNN skips the rest
    return dq, jnp.where(is_written, dk, 0), jnp.where(is_written, dv, 0)


def _attention(x: Operands, settings: Settings) -> Callable[[Array, Array, Array], Array]:
    scale = 1 / math.sqrt(x.q.shape[3]) if settings.scale is None else settings.scale
    flash = functools.partial(_flash, scale=scale)
    if not _needs_table(x, settings):
        return functools.partial(flash, lengths=x.lengths, causal=bool(settings.causal), window=settings.window)
    if x.mask is not None and x.mask.dtype == bool:
        return functools.partial(flash, table=x.mask)
    table = _table(x, settings)
    # cuDNN is never shown a row with every key masked, which it would turn into NaN or a wrong gradient.
    peak = table.max(-1, keepdims=True)
    is_empty = peak == -np.inf
    shifted = jnp.where(is_empty, 0, jnp.maximum(table - peak, cudnn.hidden(x.q.dtype))).astype(x.q.dtype)

    def attend(q: Array, k: Array, v: Array) -> Array:
        # A finite mask over a whole row swallows the scores, and the model weighs its keys equally.
        y = flash(jnp.where(peak <= MASKED, 0, q), k, v, table=shifted)
        return jnp.where(is_empty, 0 if settings.guard else math.nan, y)

    return attend


def _table(x: Operands, settings: Settings) -> Array:
    """All that is added to the scores, with four axes."""
    table = jnp.zeros((1, 1, 1, 1), np.float32)
    if x.bias is not None:
        table = jnp.where(True if x.keep is None else x.keep, table + widened(x.bias), 0)
    if x.mask is not None:
        table += widened(x.mask)
    keys = jnp.arange(x.k.shape[2])
    if settings.causal:
        behind = jnp.arange(x.q.shape[2])[:, None] - keys
        table = jnp.where((behind >= 0) & (behind < (settings.window or x.q.shape[2])), table, -np.inf)
    return table if x.lengths is None else jnp.where(keys < x.lengths[:, None, None, None], table, -np.inf)


def _flash(q: Array, k: Array, v: Array, table: Array = None, **settings: Any) -> Array:
    if table is not None:
        table = jnp.broadcast_to(table, (*table.shape[:2], q.shape[2], k.shape[2]))
    # The swaps cancel the exporter's own, so that cuDNN reads the projections where they lie.
    return cudnn.attention(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), table, **settings).swapaxes(1, 2)
