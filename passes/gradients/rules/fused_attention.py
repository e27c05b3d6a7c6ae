"""The attention op."""

import functools
from typing import Any

from ....graph import Builder, Node, Tensor
from ....graph import attention as op
from ..broadcasting import sum_to
from ..registry import Terms, gradient


@gradient(op.ATTENTION, operands=range(5))
def attention(
    b: Builder,
    dy: Tensor | None,
    y: Tensor,
    *operands: Tensor | None,
    node: Node,
    cotangents: list[Tensor | None],
    positions: list[int],
    **attrs: Any,
) -> Terms:
    x, settings = op.Operands(*operands), op.Settings(**attrs)
    dims = x.q.dims and x.k.dims and (*x.q.dims[:3], x.k.dims[2])
    if len(node.outputs) == 1:  # the forward node becomes a call that also gives its weights
        _, *more = b.kernel("FusedAttention", op.body, operands, 2 if x.training is None else 3, **attrs)
        fuller = b.nodes.pop()
        fuller.inputs, fuller.outputs = [], []
        node.op, node.outputs = fuller.op, [y, *more]
        for tensor in more:
            tensor.dtype, tensor.dims = x.v.dtype, dims
    weights, dropped = node.outputs[1], node.outputs[-1]
    dy = dy or b.Expand(b.like(0, y), b.Shape(y))
    if max(positions) < 3 and x.training is None and not any(cotangents[1:]):
        dy.dims = y.dims
        terms = b.kernel("FusedAttentionGrad", _body, [dy, weights, *operands], 3, **attrs)
        return [functools.partial(terms.__getitem__, position) for position in range(3)]
    of_total = _of_total(b, dy, weights, dropped, x, settings, *cotangents[1:])
    of_kept = _where_kept(b, of_total, x)
    return [
        lambda: _of_queries(b, _of_products(b, of_kept, x, settings), x, settings),
        lambda: _of_keys(b, _of_products(b, of_kept, x, settings), x, settings),
        lambda: _of_values(b, dy, dropped, x, settings),
        lambda: b.CastLike(sum_to(b, of_kept, x.bias, dims), x.bias),
        lambda: b.CastLike(sum_to(b, of_total, x.mask, dims), x.mask),
    ]


def _body(b: Builder, dy: Tensor, weights: Tensor, *operands: Tensor | None, **attrs: Any) -> list[Tensor]:
    x, settings = op.Operands(*operands), op.Settings(**attrs)
    of_products = _of_products(b, _where_kept(b, _of_total(b, dy, weights, weights, x, settings), x), x, settings)
    return [
        _of_queries(b, of_products, x, settings),
        _of_keys(b, of_products, x, settings),
        _of_values(b, dy, weights, x, settings),
    ]


def _of_total(
    b: Builder,
    dy: Tensor,
    weights: Tensor,
    dropped: Tensor,
    x: op.Operands,
    settings: op.Settings,
    of_weights: Tensor | None = None,
    of_dropped: Tensor | None = None,
) -> Tensor:
    """The cotangent of what the softmax reads. A dropped weight is a multiple of the weight, so no mask is needed."""

    def wide(tensor: Tensor) -> Tensor:
        return op.widened(b, tensor, x.q)

    through = wide(op.product(b, b.CastLike(dy, x.v), op.swapped(b, x.v), settings))
    shares = b.Mul(wide(dropped), b.Add(through, wide(of_dropped)) if of_dropped else through)
    if of_weights is not None:
        shares = b.Add(shares, b.Mul(wide(weights), wide(of_weights)))
    return b.Sub(shares, b.Mul(wide(weights), b.ReduceSum(shares, [-1])))


def _where_kept(b: Builder, of_total: Tensor, x: op.Operands) -> Tensor:
    return of_total if x.keep is None else b.Where(x.keep, of_total, 0)


def _of_products(b: Builder, of_capped: Tensor, x: op.Operands, settings: op.Settings) -> Tensor:
    if settings.softcap:
        ratio = b.Div(op.scores(b, op.Operands(*x[:3]), settings)[1], settings.softcap)
        of_capped = b.Mul(of_capped, b.Sub(1, b.Mul(ratio, ratio)))
    return b.CastLike(b.Mul(of_capped, op.scale(b, x.q, settings)), x.q)


def _of_queries(b: Builder, of_products: Tensor, x: op.Operands, settings: op.Settings) -> Tensor:
    return op.product(b, of_products, x.k, settings)


def _of_keys(b: Builder, of_products: Tensor, x: op.Operands, settings: op.Settings) -> Tensor:
    return _summed_over_queries(b, of_products, x.q, x.k, settings)


def _of_values(b: Builder, dy: Tensor, dropped: Tensor, x: op.Operands, settings: op.Settings) -> Tensor:
    return _summed_over_queries(b, dropped, b.CastLike(dy, x.v), x.v, settings)


def _summed_over_queries(b: Builder, table: Tensor, rows: Tensor, like: Tensor, settings: op.Settings) -> Tensor:
    """`table.T @ rows`, over all the queries that a group serves."""
    if settings.grouped:
        count = b.Div(b.ReduceProd(b.Shape(rows, start=1, end=3)), b.Shape(like, start=1, end=2))
        table, rows = (
            b.Reshape(each, b.Concat(b.Shape(like, end=2), count, b.Shape(each, start=3), axis=0), allowzero=1)
            for each in (table, rows)
        )
    return b.MatMul(op.swapped(b, table), rows)
