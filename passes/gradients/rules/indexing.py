"""Slices, gathers and scatters."""

from collections.abc import Callable
from typing import Any

from ....graph import Builder, Constant, Node, Tensor
from ....graph.parameters.module_paths import origin
from ....graph.parameters.padding_rows import PADDING_ROW
from ..registry import NotPortable, Terms, gradient
from ..values import cast_like, zeros_like
from ..vjp import fused_vjp
from .common import flat, moved_back, numbered, output_of, reshape_like, scatter_sum, size_along, sizes


@gradient("Slice", "Compress", operands=[0])
def select(b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, **attrs: Any) -> Terms:
    if node.kind == "Slice":
        return moved_back(b, node, dy)
    return lambda: scatter_sum(b, dy, b.Compress(numbered(b, inputs[0]), inputs[1], **attrs), inputs[0])


@gradient("GatherElements", "GatherND", operands=[0])
def gather_elements(b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, **attrs: Any) -> Terms:
    return moved_back(b, node, dy, wide=True)


@gradient("Gather", operands=[0])
def gather(b: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, node: Node, axis: int = 0) -> Terms:
    def counted() -> Tensor:
        table = origin(x)
        if not isinstance(table, Constant) or PADDING_ROW not in table.metadata:
            return dy
        return b.Where(b.Unsqueeze(b.Equal(indices, int(table.metadata[PADDING_ROW])), [-1]), 0, dy)

    return lambda: fused_vjp(b, node, counted(), 0, add_slices, wide=True)


def add_slices(b: Builder, dy: Tensor, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The gradient of Gather, worked out on `x` seen as [before the axis, the axis, after it]."""
    before = b.ReduceProd(sizes(b, x, 0, axis))
    after = b.constant([1]) if axis == -1 else b.ReduceProd(sizes(b, x, axis + 1))
    taken = b.Concat(before, b.Unsqueeze(b.Size(indices), [0]), after, axis=0)
    zeros = b.Expand(b.like(0, dy), b.Concat(before, size_along(b, x, axis), after, axis=0))
    rows = b.Expand(b.Unsqueeze(flat(b, indices), [0, 2]), taken)
    total = b.ScatterElements(zeros, rows, b.Reshape(dy, taken, allowzero=1), axis=1, reduction="add")
    return reshape_like(b, total, x)


@gradient("ScatterElements", "ScatterND", operands=[0, 2])
def scatter(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    node: Node,
    reduction: str = "none",
    **axis: Any,
) -> Terms:
    def read(values: Tensor) -> Tensor:
        return b.node(node.op.replace("Scatter", "Gather"), [values, indices], **axis)[0]

    def write(values: Tensor, new: Tensor, how: str) -> Tensor:
        return b.node(node.op, [values, indices, new], reduction=how, **axis)[0]

    if reduction == "add":
        return lambda: dy, None, lambda: read(dy)
    if reduction == "none":
        return lambda: write(dy, zeros_like(b, updates), "none"), None, lambda: read(dy)
    if reduction == "mul":
        return (
            lambda: write(dy, updates, "mul"),
            None,
            lambda: b.Mul(read(dy), _other_factors(b, x, updates, read, write)),
        )
    if reduction == "mean":
        ones = [b.Add(zeros_like(b, tensor), 1) for tensor in (x, updates)]
        each = b.Div(dy, write(ones[0], ones[1], "add"))
        return lambda: each, None, lambda: read(each)
    if reduction not in ("max", "min"):
        raise NotPortable
    kept, wins = cast_like(b, b.Equal(x, y), dy), cast_like(b, b.Equal(updates, read(y)), dy)
    share = b.Div(dy, b.Max(write(kept, wins, "add"), 1))
    return lambda: b.Mul(share, kept), None, lambda: b.Mul(read(share), wins)


def _other_factors(
    b: Builder, x: Tensor, updates: Tensor, read: Callable[..., Tensor], write: Callable[..., Tensor]
) -> Tensor:
    is_zero = b.Equal(updates, 0)
    zeros, nonzero = cast_like(b, is_zero, x), b.Where(is_zero, 1, updates)
    no_other_is_zero = b.Equal(read(write(zeros_like(b, x), zeros, "add")), zeros)
    return b.Where(no_other_is_zero, b.Div(read(write(x, nonzero, "mul")), nonzero), 0)


@gradient("TensorScatter", operands=[0, 1])
def tensor_scatter(
    b: Builder, dy: Tensor, y: Tensor, cache: Tensor, update: Tensor, starts: Tensor | None = None, **attrs: Any
) -> Terms:
    def of_update() -> Tensor:
        # Position 0 is a spare that collects the elements which still hold the cache.
        origins = b.TensorScatter(
            b.Expand(b.constant(0), b.shape(cache)), b.Add(numbered(b, update), 1), starts, **attrs
        )
        padded = b.Pad(flat(b, update), [1, 0])
        return reshape_like(b, b.Slice(scatter_sum(b, dy, origins, padded), [1], b.Shape(padded)), update)

    return lambda: b.TensorScatter(dy, zeros_like(b, update), starts, **attrs), of_update


@gradient("OneHot", operands=[2])
def one_hot(b: Builder, dy: Tensor, y: Tensor, indices: Tensor, depth: Tensor, values: Tensor, **attrs: Any) -> Terms:
    return lambda: scatter_sum(
        b, dy, b.OneHot(b.cast(indices, "int64"), b.cast(depth, "int64"), [0, 1], **attrs), values
    )


@gradient("Unique")
def unique(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, node: Node, axis: int | None = None, **attrs: Any) -> Terms:
    first = output_of(b, node, 1, "int64")
    return lambda: scatter_sum(b, dy, first, x) if axis is None else add_slices(b, dy, x, first, axis)


@gradient("MaxUnpool", operands=[0])
def max_unpool(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, shape: Tensor | None = None, **attrs: Any
) -> Terms:
    if shape is not None:  # runtimes disagree on which shape the indices then count in
        raise NotPortable
    # Overlapping windows may pick one element twice. Only the copy that was written last reaches the output.
    order = flat(b, numbered(b, x))
    last = b.ScatterElements(flat(b, b.Expand(b.constant(0), b.shape(y))), flat(b, indices), order, reduction="max")
    return lambda: b.Where(b.Equal(b.Gather(last, indices), numbered(b, x)), b.Gather(flat(b, dy), indices), 0)
