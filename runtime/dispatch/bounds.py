"""Decides, from the calls so far, which input axes to pad and how far."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ...lowering.specialize.padding import Bound
from ..compile.compiler import MAX_EXECUTABLES

Shape = tuple[int, ...]
InputAxis = tuple[str, int]

# Two sizes are common without being ragged: a full batch and the last one.
_SIZES_THAT_MEAN_RAGGED = 3
# Padding a cache costs little next to the weights that each step reads, so it grows in large strides.
_MIN_CACHE_CAPACITY = 128
_MIN_STRIDE = 16


def capacity_for(length: int) -> int:
    """2, 4, 8, then multiples of 16, and from 128 on four steps to each doubling."""
    if length <= _MIN_STRIDE:
        return _power_of_two(length)
    stride = max(_power_of_two(length) // 8, _MIN_STRIDE)
    return -(-length // stride) * stride


def _power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


class History:
    """The shapes that a model has been called with. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sizes: dict[InputAxis, set[int]] = defaultdict(set)
        self._varying: set[InputAxis] = set()
        self._growing: set[InputAxis] = set()
        self._unpadded: set[tuple[Shape, ...]] = set()
        self._last: Mapping[str, Shape] = {}
        self._returned: Collection[Shape] = ()

    def note_outputs(self, shapes: Iterable[Shape]) -> None:
        self._returned = set(shapes)

    def bounds(self, shapes: Mapping[str, Shape]) -> tuple[tuple[Bound, ...], list[int]]:
        """Records a call. Returns the groups of axes to pad in it, and the length of each."""
        if (signature := tuple(shapes.values())) in self._unpadded:  # it has its executable
            self._last = shapes
            return (), []
        with self._lock:
            self._record(shapes)
            groups: dict[int, list[InputAxis]] = defaultdict(list)
            for name, shape in shapes.items():
                for position, size in enumerate(shape):
                    if size > 1 and (name, position) in self._varying:
                        groups[size].append((name, position))
            if not groups and len(self._unpadded) < MAX_EXECUTABLES:
                self._unpadded.add(signature)
            capacities = {length: capacity_for(length) for length in groups}
            for length in (length for length, axes in groups.items() if not self._growing.isdisjoint(axes)):
                # An axis that spans the cache and the new elements, as a mask does, crosses each bound with it.
                alike = [other for other in groups if other - length in (0, 1, *groups)]
                capacities |= dict.fromkeys(alike, max(_power_of_two(max(alike)), _MIN_CACHE_CAPACITY))
        return tuple(Bound(tuple(axes), capacities[length]) for length, axes in groups.items()), list(groups)

    def _record(self, shapes: Mapping[str, Shape]) -> None:
        changed, grown = [], []
        for name, shape in shapes.items():
            before = self._last.get(name, ())
            if shape == before:
                continue
            for position, size in enumerate(shape):
                if len(sizes := self._sizes[name, position]) < _SIZES_THAT_MEAN_RAGGED:
                    sizes.add(size)
                if len(sizes) == _SIZES_THAT_MEAN_RAGGED:
                    self._varying.add((name, position))
            if len(shape) == len(before):
                axes = [position for position, (size, old) in enumerate(zip(shape, before)) if size != old]
                changed += [(name, position) for position in axes]
                if len(axes) == 1 and shape > before and shape in self._returned:
                    grown.append((name, axes[0]))
        if grown:  # an output has come back as a longer input, and will again
            self._growing.update(grown)
            self._varying.update(changed)
        self._last = shapes
