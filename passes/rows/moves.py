"""Moves the rows of a set into their slots, and back."""

from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Tensor
from ..gradients.registry import Terms, gradient
from .plan import RowSet


@dataclass(frozen=True)
class Mover:
    """A spare slot is zero, and so is a dead row once it is unpacked: no example's values ever stand in for another's.

    Attributes:
        rows: The row in each slot. One past the last stands for none.
        slots: The slot of each row, likewise.
    """

    set: RowSet
    rows: Tensor
    slots: Tensor

    def pack(self, b: Builder, matrix: Tensor) -> Tensor:
        return _move_rows(b, matrix, self.rows, self.slots)

    def unpack(self, b: Builder, matrix: Tensor) -> Tensor:
        return _move_rows(b, matrix, self.slots, self.rows)

    def is_used(self, b: Builder, rank: int) -> Tensor:
        """For each slot, along the first of so many axes."""
        return b.Reshape(b.Less(self.rows, np.int32(self.set.total)), [-1, *[1] * (rank - 1)])


def _move_rows(b: Builder, x: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
    """Row `sources[i]` of `x` for each i. `destinations` is the way back, so the gradient needs no scatter."""
    (moved,) = b.kernel(
        "MoveRows", lambda b, x, at, _: [b.Gather(b.Pad(x, [0, 0, 1, 0]), at)], [x, sources, destinations]
    )
    moved.dtype = x.dtype
    return moved


@gradient("suture.MoveRows", operands=[0])
def _move_back(b: Builder, dy: Tensor, y: Tensor, x: Tensor, sources: Tensor, destinations: Tensor) -> Terms:
    return lambda: _move_rows(b, dy, destinations, sources)
