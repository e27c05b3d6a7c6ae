"""Pieces that rules of several families use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....graph import Builder, Node, Tensor, Variable
from ....graph.ir import is_fixed
from ..registry import NotPortable, Term
from ..values import cast_like, widened
from ..values import zeros_like as zeros_like
from ..vjp import fused_vjp


def rank_of(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise NotPortable
    return tensor.rank


def output_of(b: Builder, node: Node, position: int, dtype: Any) -> Tensor:
    """An optional output of the forward node, which is made to give it if it does not."""
    node.outputs.extend([Variable("") for _ in range(len(node.outputs), position + 1)])
    if not node.outputs[position].name:
        node.outputs[position] = Variable(b.names.fresh(f"{node.name or node.op}:{position}"), np.dtype(dtype))
    return node.outputs[position]


def sizes(b: Builder, tensor: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    """A slice of the shape, as a constant where it is known."""
    dims = None if tensor.dims is None else tensor.dims[start:end]
    if is_fixed(dims):
        return b.constant(dims, "int64")  # type: ignore[arg-type]
    return b.Shape(tensor, start=start, end=end)


def size_along(b: Builder, tensor: Tensor, axis: int) -> Tensor:
    """The size of one axis, as a vector of one element."""
    return sizes(b, tensor, axis, axis + 1 or None)


def element_count(b: Builder, tensor: Tensor) -> Tensor:
    if is_fixed(tensor.dims):
        return b.constant(math.prod(tensor.dims), "int64")  # type: ignore[arg-type]
    return b.Size(tensor)


def positions_along(b: Builder, tensor: Tensor, axis: int) -> Tensor:
    """0, 1, 2 and so on, for the length of one axis."""
    return b.Range(0, b.Squeeze(size_along(b, tensor, axis)), 1)


def reshape_like(b: Builder, values: Tensor, tensor: Tensor) -> Tensor:
    return b.Reshape(values, b.shape(tensor), allowzero=1)


def flat(b: Builder, tensor: Tensor) -> Tensor:
    return b.Reshape(tensor, [-1])


def per_channel(b: Builder, values: Tensor, rank: int) -> Tensor:
    """`values`, shaped to broadcast along axis 1."""
    return b.Reshape(values, [-1, *[1] * (rank - 2)])


def sum_per_channel(b: Builder, values: Tensor, rank: int) -> Tensor:
    return b.ReduceSum(values, [0, *range(2, rank)], keepdims=0)


def divide_or_zero(b: Builder, numerator: Tensor, denominator: Tensor) -> Tensor:
    is_zero = b.Equal(denominator, 0)
    return b.Where(is_zero, 0, b.Div(numerator, b.Where(is_zero, 1, denominator)))


def numbered(b: Builder, tensor: Tensor) -> Tensor:
    """Each element's position in row-major order."""
    return reshape_like(b, b.Range(0, element_count(b, tensor), 1), tensor)


def scatter_sum(b: Builder, values: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """Adds each value to its row-major position in zeros shaped as `like`."""
    # Not ScatterND: onnxruntime spreads that over threads, which race on repeated indices.
    wide = widened(b, values)
    zeros = b.Expand(b.like(0, wide), b.Unsqueeze(element_count(b, like), [0]))
    total = reshape_like(b, b.ScatterElements(zeros, flat(b, positions), flat(b, wide), reduction="add"), like)
    return total if wide is values else cast_like(b, total, values)


def moved_back(b: Builder, node: Node, dy: Tensor, settings: Sequence[int] | None = None, wide: bool = False) -> Term:
    """The gradient of an op that copies elements of its first input: run on their positions, it says whence each came.

    Args:
        settings: The other inputs to run it with, if not all.
    """

    def body(inner: Builder, dy: Tensor, x: Tensor, *rest: Tensor, **attrs: Any) -> Tensor:
        kept = [tensor if settings is None or k in settings else None for k, tensor in enumerate(rest, 1)]
        return scatter_sum(inner, dy, inner.node(node.op, [numbered(inner, x), *kept], **attrs)[0], x)

    return lambda: fused_vjp(b, node, dy, 0, body, wide=wide)


def fused(b: Builder, node: Node, dy: Tensor, position: int, body: Callable[..., Tensor]) -> Term:
    return lambda: fused_vjp(b, node, dy, position, body)
