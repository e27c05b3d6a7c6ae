"""Gathers and scatters with padded data or indices. An index that is out of range in the original stays so."""

import numpy as np

from ....graph import Node, Tensor
from .alignment import conformed, gapless, matched, require_whole, window
from .padder import Padded, Padder, pads
from .sizes import Axis, Unhandled


def _slots(p: Padder, indices: Padded, axis: Axis, spare: bool = False) -> Tensor:
    """`indices` into the original as indices along `axis`. Padding points at element 0, or one past the end."""
    if axis.is_padded or spare:
        known = p.known(indices)
        if known is not None and not axis.has_gaps and known.min(initial=0) >= 0:
            p.guards.require(int(known.max(initial=0)) + 1, axis.size)
            return p.cast(indices.tensor, np.int64)
        size, places = p.scalar(axis.size), p.cast(indices.tensor, np.int64)
        places = p.Where(p.Less(places, 0), p.Add(places, size), places)
        is_inside = p.And(p.GreaterOrEqual(places, 0), p.Less(places, size))
        indices = Padded(p.Where(is_inside, p.slots(axis, places), axis.capacity + 1), indices.axes)
    return p.filled(indices, axis.capacity if spare else 0).tensor


def _coordinates(p: Padder, indices: Padded, axes: tuple[Axis, ...], spare: bool = False) -> Tensor:
    """`_slots` for indices whose last axis runs over `axes`. Only the first of those has the spare element."""
    require_whole(indices.axes[-1])
    columns = [
        Padded(p.Slice(indices.tensor, [k], [k + 1], [-1]), (*indices.axes[:-1], Axis.fixed(1)))
        for k in range(indices.axes[-1].capacity)
    ]
    return p.Concat(*(_slots(p, column, axes[k], spare and not k) for k, column in enumerate(columns)), axis=-1)


def _covering(p: Padder, x: Padded, indices: Padded, position: int) -> tuple[Padded, Padded]:
    """Lays both out so that, off the indexed axis, each index stands at the place of its own row of `x`."""
    for other in range(len(x.axes)):
        if other == position:
            continue
        if x.axes[other].size.hint == indices.axes[other].size.hint:
            indices = conformed(p, indices, other, x.axes[other])
            continue
        x, indices = gapless(p, x, other), gapless(p, indices, other)
        p.guards.require(indices.axes[other].size, x.axes[other].size)
        if indices.axes[other].capacity > x.axes[other].capacity:
            indices = window(p, indices, other, p.axis(indices.axes[other].size, x.axes[other].capacity))
    return x, indices


@pads("Gather")
def gather(p: Padder, node: Node, x: Padded, indices: Padded) -> Padded:
    position = node.attrs.get("axis", 0) % len(x.axes)
    (y,) = p.again(node, x, _slots(p, indices, x.axes[position]))
    return Padded(y, (*x.axes[:position], *indices.axes, *x.axes[position + 1 :]))


@pads("GatherElements")
def gather_elements(p: Padder, node: Node, x: Padded, indices: Padded) -> Padded:
    position = node.attrs.get("axis", 0) % len(x.axes)
    x, indices = _covering(p, x, indices, position)
    return Padded(p.again(node, x, _slots(p, indices, x.axes[position]))[0], indices.axes)


@pads("GatherND")
def gather_nd(p: Padder, node: Node, x: Padded, indices: Padded) -> Padded:
    batch, operands = node.attrs.get("batch_dims", 0), [x, indices]
    for position in range(batch):
        matched(p, operands, [(0, position), (1, position)])
    x, indices = operands
    (y,) = p.again(node, x, _coordinates(p, indices, x.axes[batch:]))
    return Padded(y, (*indices.axes[:-1], *x.axes[batch + indices.axes[-1].capacity :]))


@pads("ScatterElements")
def scatter_elements(p: Padder, node: Node, x: Padded, indices: Padded, updates: Padded) -> Padded:
    position = node.attrs.get("axis", 0) % len(x.axes)
    x, indices = _covering(p, x, indices, position)
    slots = _slots(p, indices, x.axes[position], indices.is_padded)
    return _scatter(p, node, x, slots, _laid_out(p, updates, indices.axes), position, indices.is_padded)


@pads("ScatterND")
def scatter_nd(p: Padder, node: Node, x: Padded, indices: Padded, updates: Padded) -> Padded:
    slots = _coordinates(p, indices, x.axes, indices.is_padded)
    updates = _laid_out(p, updates, (*indices.axes[:-1], *x.axes[indices.axes[-1].capacity :]))
    return _scatter(p, node, x, slots, updates, 0, indices.is_padded)


def _laid_out(p: Padder, x: Padded, axes: tuple[Axis, ...]) -> Padded:
    if len(x.axes) != len(axes):
        raise Unhandled("the ranks disagree")
    for position, axis in enumerate(axes):
        x = conformed(p, x, position, axis)
    return x


def _scatter(p: Padder, node: Node, x: Padded, slots: Tensor, updates: Padded, position: int, spare: bool) -> Padded:
    """With `spare`, the padding of `updates` lands in an extra element, which is then cut off."""
    (y,) = p.again(node, p.Pad(x.tensor, [0, 1], None, [position]) if spare else x, slots, updates)
    return Padded(p.Slice(y, [0], [-1], [position]) if spare else y, x.axes)
