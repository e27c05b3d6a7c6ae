"""The kernel of dead-row elimination."""

from ..registry import lowers
from ..tracing.context import Array


@lowers("suture.MoveRows")
def move_rows(x: Array, sources: Array, destinations: Array) -> Array:
    return x.at[sources].get(mode="promise_in_bounds", wrap_negative_indices=False)
