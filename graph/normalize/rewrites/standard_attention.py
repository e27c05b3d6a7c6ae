"""ONNX's own Attention. It stays in a model's file, and becomes Suture's attention op when the model is compiled."""

import numpy as np

from ... import attention as op
from ...builder import Builder
from ...ir import Tensor
from .common import dtype_of, join, merge_heads, positions, rank_of, size_of, split_heads
from .registry import Results, refuse, rewrites


@rewrites("Attention", is_late=True)
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int = 1,
) -> Results:
    (q, heads), (k, groups), (v, _) = (
        _with_heads(b, x, count) for x, count in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    refuse(f"{heads} query heads, which {groups} key heads cannot share out", heads and groups and heads % groups)
    first_query = None
    if past_key is not None and past_value is not None:
        k, v, first_query = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2), size_of(b, past_key, 2)
    elif key_counts is not None:
        first_query = b.Sub(b.Unsqueeze(key_counts, [1, 2, 3]), size_of(b, q, 2))

    keys, queries = positions(b, size_of(b, k, 2)), b.Unsqueeze(positions(b, size_of(b, q, 2)), [1])
    ahead = b.Sub(keys, queries if first_query is None else b.Add(queries, first_query))
    is_plainly_causal = bool(is_causal) and first_query is None
    shown = []
    if not is_plainly_causal and (is_causal or right_window_size >= 0):
        shown.append(b.LessOrEqual(ahead, 0 if is_causal else right_window_size))
    if not is_plainly_causal and left_window_size >= 0:
        shown.append(b.GreaterOrEqual(ahead, -left_window_size))
    if key_counts is not None:
        shown.append(b.Less(keys, b.Unsqueeze(key_counts, [1, 2, 3])))
    mask = mask and _for_all_keys(b, mask, size_of(b, k, 2))
    keep = mask if mask is not None and mask.dtype == bool else None
    if keep is not None:
        mask, shown = None, [keep, *shown]
    for condition in shown:
        mask = b.Where(condition, mask or b.constant(0, np.float32), -np.inf)

    x = op.Operands(q, k, v, mask=mask, keep=keep)
    window = left_window_size + 1 if is_plainly_causal and left_window_size >= 0 else None
    settings = op.Settings(
        scale,
        softcap if softcap > 0 else None,
        grouped=None if heads and heads == groups else 1,
        causal=1 if is_plainly_causal else None,
        window=window,
        guard="empty" if mask or window else None,
        wide=1 if dtype_of(q) == np.float16 else None,
    )
    y, shown_scores = op.attend(b, x, settings), None
    if outputs > 3:
        stages = op.scores(b, x, settings)
        shown_scores = b.CastLike((*stages, op.softmax(b, stages[-1], settings))[qk_matmul_output_mode], q)
    return merge_heads(b, y) if rank_of(query) == 3 else y, k, v, shown_scores


def _with_heads(b: Builder, x: Tensor, count: int) -> tuple[Tensor, int]:
    """`x` as [batch, heads, length, size], and the number of heads, or zero if that is not known."""
    dtype_of(x)
    if rank_of(x) == 4:
        return x, x.dims[1] if x.dims and isinstance(x.dims[1], int) else 0
    refuse("an input of rank 3 and no number of heads", not count)
    return split_heads(b, x, count), count


def _for_all_keys(b: Builder, mask: Tensor, count: Tensor) -> Tensor:
    """Keys beyond a mask's end are hidden. Before opset 24, a mask of length one stands for them all."""
    is_boolean, is_scalar = dtype_of(mask).kind == "b", mask.dims == ()
    mask = b.cast(mask, np.float32) if dtype_of(mask).kind in "iu" else mask
    if b.model.opsets[""] < 24 or is_scalar:
        return mask
    missing = b.Sub(count, size_of(b, mask, -1))
    return b.Pad(mask, join(b, [0], missing), b.like(False if is_boolean else -np.inf, mask), [-1])
