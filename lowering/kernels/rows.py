"""The kernels that skip dead rows."""

from ..registry import lowers
from ..tracing.context import Array


@lowers("suture.MoveRows")
def move_rows(x: Array, sources: Array, destinations: Array) -> Array:
    return x.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@lowers("suture.PartlyRead")
def partly_read(x: Array, is_read: Array) -> Array:
    return x
