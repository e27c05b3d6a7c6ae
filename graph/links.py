"""graphsurgeon's def-use lists, made several times faster to create. A copy of a graph is mostly these."""

from collections.abc import Iterable
from typing import Any

from onnx_graphsurgeon.util.misc import SynchronizedList


class _Links(SynchronizedList):
    __slots__ = ("parent_obj",)

    def __init__(self, owner: Any, items: Iterable[Any] = ()) -> None:
        self.parent_obj = owner
        if items:
            self.extend(items)


class Inputs(_Links):
    """A node's inputs or a tensor's producer. Each item lists the owner among its `outputs`."""

    field_name = "outputs"


class Outputs(_Links):
    field_name = "inputs"
