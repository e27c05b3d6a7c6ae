"""The attention op, as its standard body computes it. `gpu/cudnn_attention` has the case of a fused kernel."""

from typing import Any

import jax.numpy as jnp

from ...graph import Node
from ...graph.attention import ATTENTION, Operands, given
from ..registry import lowers
from ..tracing.context import Array

# Beyond this a key could outscore the finite mask that hides it from another sequence.
_MAX_KEY = 2.0**26


@lowers(ATTENTION)
def attention(*operands: Array, node: Node, interpreter: Any, **attrs: Any) -> tuple[Array, ...]:
    return tuple(interpreter.lower_body(node, given(kept_apart(Operands(*operands), node))))


@lowers(f"{ATTENTION}Grad")
def attention_gradient(*operands: Array, node: Node, interpreter: Any, **attrs: Any) -> tuple[Array, ...]:
    return tuple(interpreter.lower_body(node, operands))


def is_differentiated(node: Node) -> bool:
    return len(node.outputs) > 1


def kept_apart(x: Operands, node: Node, bounds_keys: bool = False) -> Operands:
    """Operands with which a NaN spoils its own sequence and no other in its row, although zero times NaN is NaN.

    A training step has no need of it, since any NaN reaches the sum that it differentiates.
    """
    if x.segments is None or is_differentiated(node):
        return x
    is_sound = (jnp.isfinite(x.k) & jnp.isfinite(x.v).all(-1, keepdims=True)).all((1, 3))
    is_spoiled = ((x.segments[:, :, None] == x.segments[:, None]) & ~is_sound[:, None]).any(-1)
    k, v = (jnp.where(jnp.isfinite(each), each, 0) for each in (x.k, x.v))
    q = jnp.where(is_spoiled[:, None, :, None], jnp.nan, x.q)
    return x._replace(q=q, k=jnp.clip(k, -_MAX_KEY, _MAX_KEY) if bounds_keys else k, v=v)
