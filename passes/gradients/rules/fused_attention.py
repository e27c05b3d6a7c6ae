"""The fused attention kernel."""

import functools

from ....graph import Builder, Node, Tensor
from ....graph.attention import DIFFERENTIATED, swap_last_axes, weights
from ..broadcasting import sum_to
from ..registry import Terms, gradient


@gradient("suture.FusedAttention", operands=range(5))
def fused_attention(
    b: Builder, dy: Tensor, y: Tensor, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, node: Node, guarded: int
) -> Terms:
    node.metadata = {**node.metadata, DIFFERENTIATED: "true"}
    scale, bias, keep = (*masks, None, None, None)[:3]
    dy.dims = y.dims

    @functools.cache
    def of_operands() -> list[Tensor]:
        return b.kernel("FusedAttentionGrad", _of_operands, [dy, q, k, v, *masks], 3, guarded=guarded)

    @functools.cache
    def of_scores() -> Tensor:
        return _of_scores(b, dy, weights(b, q, k, *masks, guarded=guarded), v)

    def of_scale() -> Tensor:
        products = b.MatMul(q, swap_last_axes(b, k, k.rank))
        total = b.ReduceSum(b.Mul(_where_kept(b, of_scores(), keep), products), keepdims=0)
        return b.Reshape(b.CastLike(total, scale), b.Shape(scale))

    def of_bias() -> Tensor:
        assert bias is not None and q.dims is not None and k.dims is not None
        return sum_to(b, b.CastLike(of_scores(), bias), bias, (*q.dims[:-1], k.dims[-2]))

    return lambda: of_operands()[0], lambda: of_operands()[1], lambda: of_operands()[2], of_scale, of_bias


def _of_operands(
    b: Builder, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, guarded: int
) -> list[Tensor]:
    scale, _, keep = (*masks, None, None, None)[:3]
    p = weights(b, q, k, *masks, guarded=guarded)
    of_products = _where_kept(b, _of_scores(b, dy, p, v), keep)
    if scale is not None:
        of_products = b.Mul(of_products, b.CastLike(scale, q))
    return [
        b.MatMul(of_products, k),
        b.MatMul(swap_last_axes(b, of_products, q.rank), q),
        b.MatMul(swap_last_axes(b, p, q.rank), dy),
    ]


def _of_scores(b: Builder, dy: Tensor, p: Tensor, v: Tensor) -> Tensor:
    of_weights = b.MatMul(dy, swap_last_axes(b, v, v.rank))
    return b.Mul(p, b.Sub(of_weights, b.ReduceSum(b.Mul(p, of_weights), [-1])))


def _where_kept(b: Builder, x: Tensor, keep: Tensor | None) -> Tensor:
    return x if keep is None else b.Where(keep, x, b.like(0, x))
