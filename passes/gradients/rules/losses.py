"""Losses."""

from ....graph import Builder, Node, Tensor
from ..registry import Terms, gradient
from ..values import cast_like, widened, zeros_like
from .activations import through_log_softmax
from .common import divide_or_zero, per_channel, positions_along, rank_of, scatter_sum


@gradient("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", operands=[0, 2], wide=True)
def likelihood(
    b: Builder,
    dy: Tensor | None,
    y: Tensor,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    node: Node,
    cotangents: list[Tensor | None],
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Terms:
    takes_scores = node.op == "SoftmaxCrossEntropyLoss"
    log_probabilities = b.LogSoftmax(x, axis=1) if takes_scores else x
    rank = x.rank or rank_of(labels) + 1
    labels = b.cast(labels, "int64")
    is_ignored = b.Equal(labels, -(2**63) if ignore_index is None else ignore_index)
    labels = b.Where(is_ignored, 0, labels)
    weight = b.Where(is_ignored, 0, b.like(1, x) if weights is None else b.Gather(weights, labels))
    each = dy or zeros_like(b, y)
    if reduction == "mean":
        each = divide_or_zero(b, each, b.ReduceSum(weight, keepdims=0))

    def of_x() -> Tensor:
        is_label = b.Equal(b.Unsqueeze(labels, [1]), per_channel(b, positions_along(b, x, 1), rank))
        factor = b.Unsqueeze(b.Mul(each, weight), [1])
        if not takes_scores:
            return b.Where(is_label, b.Neg(factor), 0)
        term = b.Mul(factor, b.Sub(b.Exp(log_probabilities), cast_like(b, is_label, x)))
        direct = cotangents[1] if len(cotangents) > 1 else None
        return b.Add(term, through_log_softmax(b, widened(b, direct), log_probabilities, 1)) if direct else term

    def of_weights() -> Tensor:
        assert weights is not None
        losses = b.Neg(b.Squeeze(b.GatherElements(log_probabilities, b.Unsqueeze(labels, [1]), axis=1), [1]))
        excess = b.Sub(losses, y) if reduction == "mean" else losses
        return scatter_sum(b, b.Where(is_ignored, 0, b.Mul(each, excess)), labels, weights)

    return of_x, None, of_weights
