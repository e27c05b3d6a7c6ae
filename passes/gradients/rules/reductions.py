"""Reductions, running totals and selections along an axis."""

from collections.abc import Callable
from typing import Any

from ....graph import Builder, Node, Tensor
from ..registry import Terms, generic_gradient, gradient
from ..values import cast_like, zeros_like
from .common import divide_or_zero, element_count, output_of, reshape_like

generic_gradient("CumProd", operands=[0])

# Reduces a tensor over the node's axes, with the op named, and keeps them.
Reduce = Callable[[str, Tensor], Tensor]


def reduction(*kinds: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers `term(b, dy, y, x, reduce)`, in which `dy` and `y` broadcast against `x`."""

    def register(term: Callable[..., Tensor]) -> None:
        @gradient(*kinds, operands=[0], wide=True)
        def rule(
            b: Builder, dy: Tensor, y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, **attrs: Any
        ) -> Terms:
            def kept(tensor: Tensor) -> Tensor:
                return tensor if keepdims or axes is None or axes.dims == (0,) else b.Unsqueeze(tensor, axes)

            return lambda: term(b, kept(dy), kept(y), x, lambda op, values: b.node(op, [values, axes], **attrs)[0])

    return register


def _spread_evenly(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    count = b.Div(element_count(b, x), b.Max(element_count(b, y), 1))
    return b.Expand(b.Div(dy, cast_like(b, count, dy)), b.shape(x))


def _share_among_ties(b: Builder, dy: Tensor, y: Tensor, x: Tensor, reduce: Reduce) -> Tensor:
    wins = cast_like(b, b.Equal(x, y), dy)
    return b.Mul(wins, b.Div(dy, b.Max(reduce("ReduceSum", wins), 1)))


def _product_of_others(b: Builder, dy: Tensor, y: Tensor, x: Tensor, reduce: Reduce) -> Tensor:
    is_zero = b.Equal(x, 0)
    zeros, nonzero = cast_like(b, is_zero, x), b.Where(is_zero, 1, x)
    others = b.Div(reduce("ReduceProd", nonzero), nonzero)
    return b.Where(b.Equal(reduce("ReduceSum", zeros), zeros), b.Mul(dy, others), 0)


reduction("ReduceSum")(lambda b, dy, y, x, reduce: b.Expand(dy, b.shape(x)))
reduction("ReduceMean", "GlobalAveragePool")(lambda b, dy, y, x, reduce: _spread_evenly(b, dy, y, x))
reduction("ReduceMax", "ReduceMin")(_share_among_ties)
reduction("ReduceProd")(_product_of_others)
reduction("ReduceL1")(lambda b, dy, y, x, reduce: b.Mul(dy, b.Sign(x)))
reduction("ReduceL2")(lambda b, dy, y, x, reduce: b.Mul(x, divide_or_zero(b, dy, y)))
reduction("ReduceSumSquare")(lambda b, dy, y, x, reduce: b.Mul(x, b.Add(dy, dy)))
reduction("ReduceLogSum")(lambda b, dy, y, x, reduce: b.Expand(b.Div(dy, reduce("ReduceSum", x)), b.shape(x)))
reduction("ReduceLogSumExp")(lambda b, dy, y, x, reduce: b.Mul(dy, b.Exp(b.Sub(x, y))))


@gradient("GlobalMaxPool")
def global_max_pool(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    rows = b.Flatten(x, axis=2)
    placed = b.ScatterElements(zeros_like(b, rows), b.ArgMax(rows, axis=1), b.Flatten(dy, axis=2), axis=1)
    return lambda: reshape_like(b, placed, x)


@gradient("CumSum", operands=[0], wide=True)
def cumulative_sum(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Terms:
    return lambda: b.CumSum(dy, axis, exclusive=exclusive, reverse=1 - reverse)


@gradient("TopK", operands=[0])
def top_k(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, k: Tensor, *, node: Node, axis: int = -1, **attrs: Any
) -> Terms:
    return lambda: b.ScatterElements(zeros_like(b, x), output_of(b, node, 1, "int64"), dy, axis=axis)
