"""Moves elements along an axis, so that operands agree on where each one lies."""

from collections.abc import Sequence

from ....graph import Tensor
from .padder import Padded, Padder
from .sizes import Axis, Size, Unhandled


def window(p: Padder, x: Padded, position: int, target: Axis, start: Size | int = 0, step: int = 1) -> Padded:
    """Element i along `target` is element `start + i * step` of `x`. Where there is none, it is anything."""
    source, start, tensor = x.axes[position], Size.of(start), x.tensor
    if source.capacity == 1:
        tensor = p.Expand(tensor, [target.capacity] + [1] * (len(x.axes) - 1 - position))
    elif not source.capacity or (step == 1 and not (start.terms or source.has_gaps or target.has_gaps)):
        before = min(max(-start.hint, 0), target.capacity)
        first = min(max(start.hint, 0), source.capacity)
        taken = min(source.capacity - first, target.capacity - before)
        if taken < source.capacity:
            tensor = p.Slice(tensor, [first], [first + taken], [position])
        if taken < target.capacity:
            tensor = p.Pad(tensor, [before, target.capacity - before - taken], None, [position])
    else:

        def build() -> Tensor:
            places = p.Add(p.Mul(p.places(target), step), p.scalar(start))
            return p.slots(source, p.Clip(places, 0, p.scalar(source.size - 1)))

        tensor = p.Gather(tensor, p.once(("window", source, target, start, step), build), axis=position)
    return x.changed(tensor, position, target)


def conformed(p: Padder, x: Padded, position: int, target: Axis) -> Padded:
    """`x` with the axis at `position` laid out as `target`, which must be of the same size."""
    source = x.axes[position]
    if source == target:
        return x
    if _layout(source) != _layout(target):
        p.guards.require_equal(source.size, target.size)
        return window(p, x, position, target)
    for own, other in zip(source.factors, target.factors):
        p.guards.require_equal(own.size, other.size)
    return x.changed(x.tensor, position, target)


def _layout(axis: Axis) -> list[tuple[int, int]]:
    return [(factor.size.hint, factor.capacity) for factor in axis.factors]


def matched(p: Padder, operands: list[Padded], members: Sequence[tuple[int, int]]) -> Axis:
    """Lays out alike the axes `members`, each an operand's number and a position in it. Changes `operands`."""
    target = min((operands[k].axes[position] for k, position in members), key=lambda a: (a.is_padded, a.capacity))
    for k, position in members:
        operands[k] = conformed(p, operands[k], position % len(operands[k].axes), target)
    return target


def broadcast(p: Padder, operands: list[Padded], skipped: int = 0) -> tuple[Axis, ...]:
    """The axes that `operands` broadcast to, but for the last `skipped`. Changes `operands` to agree with them."""
    axes = []
    for position in range(-max(len(x.axes) for x in operands), -skipped):
        wide = [k for k, x in enumerate(operands) if -position <= len(x.axes) and x.axes[position].capacity != 1]
        axes.append(matched(p, operands, [(k, position) for k in wide]) if wide else Axis.fixed(1))
    return tuple(axes)


def gapless(p: Padder, x: Padded, position: int) -> Padded:
    axis = x.axes[position]
    return window(p, x, position, p.axis(axis.size)) if axis.has_gaps else x


def require_whole(*operands: Padded | Axis | None) -> None:
    if any(x is not None and x.is_padded for x in operands):
        raise Unhandled("it works along a padded axis")
