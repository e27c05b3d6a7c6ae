"""Takes the scales, the swap and the repeating of heads off an attention's queries, keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...graph import Builder, Node, Tensor
from ...graph.traits import RESHAPES, is_static, sizes, typed
from .matching import Match, fixed_factor, groups_of, is_scalar, passes_through


@dataclass
class _Source:
    """A stack of matrices, and what is left to do with it.

    Attributes:
        order: A transposition to apply first.
        fills: Where nodes that put a scalar in some rows, as padding does.
        unrepeated: The tensor whose matrices this one repeats.
    """

    tensor: Tensor
    scales: list[tuple[str, Tensor]] = field(default_factory=list)
    order: Sequence[int] | None = None
    fills: list[Node] = field(default_factory=list)
    unrepeated: Tensor | None = None


def bare_operands(b: Builder, match: Match, values: Tensor) -> tuple[Tensor, Tensor, Tensor, float]:
    """The op's `q`, `k`, `v` and `scale`."""
    (batch, heads, queries, keys), (left, right) = match.dims, match.product.inputs
    q, k, v = _source(left, takes_scales=True), _unswapped(right), _source(values, takes_scales=False)
    counts = {math.prod(sizes(each.unrepeated)[:-2]) // batch if each.unrepeated else 0 for each in (k, v)}
    is_repeated = (
        len(counts) == 1
        and all(counts)
        and all(math.prod(sizes(each.unrepeated)[:-2]) % batch == 0 for each in (k, v) if each.unrepeated)
    )
    groups = counts.pop() if is_repeated else groups_of(match.product, match.dims)
    assert groups
    # A product that only widens its operands is the op's own choice to make.
    dtype = values.dtype if q.tensor.dtype == k.tensor.dtype == values.dtype else left.dtype

    def build(source: _Source, dims: tuple[int, ...], is_repeated: bool = False) -> Tensor:
        x = source.unrepeated if is_repeated and source.unrepeated else source.tensor
        if source.order is not None:
            x = typed(b.Transpose(x, perm=list(source.order)), [sizes(x)[axis] for axis in source.order])
        x = reshaped(b, typed(b.cast(x, dtype), sizes(x)), dims)
        for fill in source.fills:
            x = typed(b.Where(fill.inputs[0], x, typed(b.cast(fill.inputs[2], dtype), sizes(fill.inputs[2]))), dims)
        return x

    size, scale = sizes(left)[-1], 1.0
    scaled = build(q, (batch, heads, queries, size))
    for kind, factor in (*q.scales, *k.scales, *match.scales):
        if value := fixed_factor(kind, factor):
            scale *= value
        else:
            factor = reshaped(b, typed(b.cast(factor, dtype), sizes(factor)), ())
            scaled = typed(b.node(kind, [scaled, factor])[0], sizes(scaled))
    matrices = (build(each, (batch, groups, keys, n), is_repeated) for each, n in ((k, size), (v, sizes(values)[-1])))
    return scaled, *matrices, scale  # type: ignore[return-value]


def reshaped(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x if sizes(x) == tuple(dims) else typed(b.Reshape(x, b.constant(dims, "int64")), dims)


def _source(tensor: Tensor, takes_scales: bool) -> _Source:
    source = _Source(tensor)
    while (node := source.tensor.producer) is not None and is_static(node) and node.inputs:
        x, dims = node.inputs[0], sizes(source.tensor)
        if node.kind in ("Div", "Mul") and takes_scales:
            side = int(node.kind == "Mul" and is_scalar(x))
            x, factor = node.inputs[side], node.inputs[1 - side]
            if not is_scalar(factor) or sizes(x) != dims:
                break
            source.scales.append((node.kind, factor))
        elif node.kind == "Where" and not takes_scales:
            condition, x, filling = node.inputs
            if len(sizes(condition)) > 2 or sizes(filling) or sizes(x) != dims:
                break
            source.fills.insert(0, node)
        elif passes_through(node):
            if source.tensor.dtype != tensor.dtype and source.tensor.dtype.itemsize < x.dtype.itemsize:
                break  # a rounding of the model's own
        elif node.kind not in RESHAPES or sizes(x)[-2:] != dims[-2:]:
            is_repeat = node.kind == "Expand" and len(dims) > 2 and sizes(x) == (*dims[:-3], 1, *dims[-2:])
            source.unrepeated = x if is_repeat else None
            break
        source.tensor = x
    return source


def _unswapped(swapped: Tensor) -> _Source:
    """The keys, from the stack of their transposes."""
    outer = _source(swapped, takes_scales=True)
    node, rank = outer.tensor.producer, len(sizes(outer.tensor))
    swap = [*range(rank - 2), rank - 1, rank - 2]
    if node is None or node.kind != "Transpose" or not is_static(node):
        return _Source(outer.tensor, outer.scales, swap)
    order = [node.attrs.get("perm", range(rank)[::-1])[axis] for axis in swap]
    if order != sorted(order):
        return _Source(node.inputs[0], outer.scales, order)
    inner = _source(node.inputs[0], takes_scales=True)
    inner.scales += outer.scales
    return inner
