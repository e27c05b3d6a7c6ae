"""Ops whose output size depends on data. Each computes that size, and asks to know it, which cuts the graph."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import RULES, lowers
from ..tracing.context import Array, is_known, known, measured


def _true_positions(mask: Array) -> Array:
    if is_known(mask):
        return np.flatnonzero(mask)
    return _first_true_positions(mask, known(jnp.count_nonzero(mask)).item())


def _first_true_positions(mask: Array, count: int) -> Array:
    mask = mask.ravel().astype(bool)
    slots = jnp.where(mask, jnp.cumsum(mask) - 1, count)
    return jnp.zeros(count, np.int64).at[slots].set(jnp.arange(mask.size), mode="drop")


@lowers("NonZero", hints=["x"])
def non_zero(x: Array) -> Array:
    xp = np if is_known(x) else jnp
    positions = _true_positions(xp.asarray(x != 0))
    if not x.ndim or not positions.size:
        return np.zeros((x.ndim, positions.size), np.int64)
    return xp.stack(xp.unravel_index(positions, x.shape))


@lowers("Compress", hints=["condition"])
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    length = x.size if axis is None else x.shape[axis]
    return jnp.take(x, _true_positions(condition[:length]), axis)


@lowers("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    length = x.shape[axis]
    if not length:
        return x, *[np.zeros(0, np.int64)] * 3
    rows = jnp.moveaxis(jax.lax.stop_gradient(x), axis, 0).reshape(length, -1)
    _, first, inverse, counts = jnp.unique(rows, True, True, True, axis=0, size=length)
    inverse = inverse.reshape(length)
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, first, length))
        first, inverse, counts = first[order], jnp.argsort(order)[inverse], counts[order]
    size, (first, inverse, counts) = measured(jnp.count_nonzero(counts), (first, inverse, counts))
    first, counts = first[: size.item()], counts[: size.item()]
    return jnp.take(x, first, axis), *(result.astype(np.int64) for result in (first, inverse, counts))


@lowers("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array = None,
    iou_threshold: Array = None,
    score_threshold: Array = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("expected boxes [batch, count, 4] and scores [batch, classes, count]")
    if most is None or not scores.size:
        return np.zeros((0, 3), np.int64)
    boxes, scores = jax.lax.stop_gradient((boxes, scores))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    select = functools.partial(
        _select_boxes,
        most=most.reshape(()),
        iou_threshold=0.0 if iou_threshold is None else iou_threshold.reshape(()),
        score_threshold=None if score_threshold is None else score_threshold.reshape(()),
    )
    chosen = jax.vmap(jax.vmap(select, (None, None, 0)))(jnp.minimum(first, second), jnp.maximum(first, second), scores)
    count, chosen = measured(jnp.count_nonzero(chosen >= 0), chosen)
    positions = _first_true_positions(chosen >= 0, count.item())
    batch, label, _ = jnp.unravel_index(positions, chosen.shape)
    return jnp.stack([batch, label, chosen.ravel()[positions]], axis=1)


def _select_boxes(
    low: Array, high: Array, scores: Array, most: Array, iou_threshold: Array, score_threshold: Array
) -> Array:
    """The boxes from the best score down, with -1 for each that is not selected."""
    order = jnp.argsort(scores, descending=True, stable=True)
    low, high = low[order], high[order]
    areas = (high - low).prod(axis=1)

    def select_best(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, remaining, selected = state
        best = remaining.argmax()
        shared = (jnp.minimum(high, high[best]) - jnp.maximum(low, low[best])).clip(0).prod(axis=1)
        overlaps = (shared > 0) & (shared / (areas + areas[best] - shared) > iou_threshold)
        return count + 1, (remaining & ~overlaps).at[best].set(False), selected.at[best].set(True)

    remaining = jnp.ones(len(scores), bool) if score_threshold is None else scores[order] > score_threshold
    start = jnp.int64(0), remaining, jnp.zeros_like(remaining)
    *_, selected = jax.lax.while_loop(lambda state: (state[0] < most) & state[1].any(), select_best, start)
    return jnp.where(selected, order, -1).astype(np.int64)


@lowers("Slice", known=["axes", "steps"], if_traced="starts")
def moving_slice(x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
    """Asks only for the window's size, so that one executable serves wherever the window lies."""
    axes = np.arange(len(starts)) if axes is None else axes
    steps = np.ones(len(starts), np.int64) if steps is None else steps.astype(np.int64)
    if not steps.all():
        raise ValueError("a step is zero")
    sizes, backward = np.array(x.shape, np.int64)[axes], (steps < 0).astype(np.int64)
    steps = steps.clip(-sizes - 1, sizes + 1)
    starts, ends = (jnp.where(bound < 0, bound + sizes, bound) for bound in (starts, ends))
    starts, ends = starts.clip(0, sizes - backward), ends.clip(-backward, sizes - backward)
    lengths = known((-((starts - ends) // steps)).clip(0, sizes))
    for k, (axis, step, length) in enumerate(zip(axes.tolist(), steps.tolist(), lengths.tolist())):
        if step == 1:
            x = jax.lax.dynamic_slice_in_dim(x, starts[k], length, axis % x.ndim)
        else:
            x = jnp.take(x, starts[k] + step * jnp.arange(length), axis)
    return x


@lowers("Range", known=["delta"], if_traced="start")
def moving_range(start: Array, limit: Array, delta: Array, **attrs: Any) -> Array:
    """Asks only for the count, so that positions may start anywhere without a compile."""
    if start.dtype.kind != "i" or not delta:
        return RULES["Range"].function(jnp, known(start), known(limit), delta, **attrs)
    start, delta = start.reshape(()), delta.reshape(())
    count = known((-((start.astype(np.int64) - limit.reshape(())) // delta)).clip(0))
    return start + delta * jnp.arange(count.item(), dtype=start.dtype)
