"""Classification losses."""

import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array
from .activations import below_peak, log_total
from .indexing import require_within
from .numerics import chosen, widened


def _loss(
    scores: Array, offset: Array, labels: Array, weights: Array, reduction: str, ignore_index: int | None
) -> Array:
    """The loss for the log-probabilities `scores - offset`, of which only the labels' own are computed."""
    classes, expected = scores.shape[1], (len(scores), *scores.shape[2:])
    if labels.shape != expected:
        raise ValueError(f"expected labels of shape {list(expected)}, found {list(labels.shape)}")
    counts = jnp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = jnp.where(counts, labels, 0)
    require_within(labels, 0, classes, f"label {{}} is out of range for {classes} classes")
    # Where no error can be raised, a bad label gives NaN.
    picked = jnp.take_along_axis(scores, jnp.where(labels < 0, classes, labels)[:, None], 1, mode="fill")
    weight = jnp.where(counts, 1 if weights is None else weights[labels], 0).astype(scores.dtype)
    losses = jnp.where(counts, (offset - picked)[:, 0], 0) * weight
    reductions = {"none": lambda: losses, "sum": losses.sum, "mean": lambda: losses.sum() / weight.sum()}
    return chosen("reduction", reduction, reductions)()


@lowers("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Array, labels: Array, weights: Array = None, *, reduction: str = "mean", ignore_index: int | None = None
) -> Array:
    return _loss(widened(x), 0, labels, weights, reduction, ignore_index).astype(x.dtype)


@lowers("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    x: Array, labels: Array, weights: Array = None, *, reduction: str = "mean", ignore_index: int | None = None
) -> tuple[Array, Array]:
    shifted = below_peak(widened(x), 1)
    offset = log_total(shifted, 1)
    loss = _loss(shifted, offset, labels, weights, reduction, ignore_index)
    return loss.astype(x.dtype), (shifted - offset).astype(x.dtype)
