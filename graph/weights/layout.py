"""Where weights go when they are stored outside the model's file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..errors import OptionError
from .equality import DistinctWeights
from .handles import SparseWeight, Weight

if TYPE_CHECKING:
    from ..ir import Model, Tensor

# The ops whose output shape can depend on the values of a float operand.
SIZED_BY_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}

_MAX_SHAPE_SIZE = 64
_PAGE = 4096
_LARGE_PAGE = 65536
_LARGE_TENSOR = 1 << 20


@dataclass(frozen=True)
class Layout:
    """Tensors of at least `threshold` bytes go to data files of at most `shard_size`. A tensor is never split."""

    threshold: int = 1024
    shard_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, int) or self.threshold < 0:
            raise OptionError(f"threshold must be a number of bytes, 0 or more; found {self.threshold!r}")
        if self.shard_size is not None and (not isinstance(self.shard_size, int) or self.shard_size < 1):
            raise OptionError(f"shard_size must be a number of bytes, 1 or more; found {self.shard_size!r}")

    def is_external(self, weight: Weight) -> bool:
        has_raw_form = weight.has_values and weight.dtype != object and not isinstance(weight, SparseWeight)
        return has_raw_form and weight.nbytes >= max(self.threshold, 1)


class Place(NamedTuple):
    shard: int
    offset: int


class Plan:
    """The place of each external weight of some models. It follows from their order and their bytes alone.

    Attributes:
        places: By handle. Equal weights have one place.
        shards: For each data file, its weights by offset.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.places: dict[Weight, Place] = {}
        self.shards: list[dict[int, Weight]] = []
        self._distinct = DistinctWeights()
        self._end = 0

    def add(self, model: Model) -> list[Weight]:
        """Places the weights of `model`, and returns those that took new room."""
        new = []
        for weight in filter(self.layout.is_external, movable_weights(model)):
            first = self._distinct.add(weight)
            if first not in self.places:
                self.places[first] = self._append(first)
                new.append(first)
            self.places[weight] = self.places[first]
        return new

    def _append(self, weight: Weight) -> Place:
        alignment = _LARGE_PAGE if weight.nbytes >= _LARGE_TENSOR else _PAGE
        offset = -(-self._end // alignment) * alignment
        if not self.shards or (self.layout.shard_size and offset + weight.nbytes > self.layout.shard_size):
            self.shards.append({})
            offset = 0
        self.shards[-1][offset] = weight
        self._end = offset + weight.nbytes
        return Place(len(self.shards) - 1, offset)


def movable_weights(model: Model) -> Iterator[Weight]:
    """The weights that other tools accept as external data: initializers, and the values of Constant nodes."""
    for graph in model.graph.walk():
        held = [(tensor, tensor) for tensor in graph.initializers]
        held += [(node.attrs.get("value"), node.outputs[0]) for node in graph.nodes if node.kind == "Constant"]
        for value, tensor in held:
            if hasattr(value, "weight") and not _may_decide_a_shape(value.weight, tensor):
                yield value.weight


def _may_decide_a_shape(weight: Weight, tensor: Tensor) -> bool:
    """Shape inference, and so onnxruntime, refuses such a tensor as external data, whatever the threshold."""
    is_index = weight.dtype.name in ("int32", "int64")
    return weight.size <= _MAX_SHAPE_SIZE and (is_index or any(node.op in SIZED_BY_FLOATS for node in tensor.outputs))
