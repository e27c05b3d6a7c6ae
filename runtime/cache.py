"""A bounded, thread-safe cache of things that are slow to make."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


@dataclass
class _Slot(Generic[Item]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    item: Item | None = None


class Cache(Generic[Item]):
    """Keeps the `capacity` most recently used items. Threads that ask for the same missing one make it once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._slots: OrderedDict[Hashable, _Slot[Item]] = OrderedDict()
        self._lock = threading.Lock()

    def reserve(self, capacity: int) -> None:
        with self._lock:
            self._capacity = max(self._capacity, capacity)

    def drop_oldest(self) -> bool:
        """False if only the newest is left."""
        with self._lock:
            return len(self._slots) > 1 and bool(self._slots.popitem(last=False))

    def get(self, key: Hashable, make: Callable[..., Item], *arguments: Any) -> Item:
        """The item for `key`, which is `make(*arguments)` if there is none."""
        with self._lock:
            if (slot := self._slots.get(key)) is None:
                slot = self._slots[key] = _Slot()
                if len(self._slots) > self._capacity:
                    self._slots.popitem(last=False)
            self._slots.move_to_end(key)
        if slot.item is None:
            with slot.lock:
                if slot.item is None:
                    slot.item = make(*arguments)
        return slot.item
