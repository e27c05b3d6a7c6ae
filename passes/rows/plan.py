"""What a graph's rewrite and its batches' feeds agree on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Tensor, Variable
from ...graph.traits import typed
from .masks import Dims
from .visibility import Band

FEED = "suture.rows"


@dataclass(frozen=True)
class Bins:
    """Whole sequences side by side, in rows of `width` slots."""

    examples: int
    length: int
    width: int


@dataclass(frozen=True)
class RowSet:
    """Rows that are packed together: at most `capacity` out of `total`."""

    total: int
    capacity: int
    bins: Bins | None = None


@dataclass(frozen=True)
class AttentionForm:
    """How one attention runs.

    Attributes:
        queries: How many of them are computed.
        lengths: Which of the plan's arrays of lengths takes the place of its mask, together with `band`.
        window: How many keys the band gives a query up to its own.
        bins: The set of rows in whose bins it runs.
    """

    queries: int
    keys: int
    lengths: int | None = None
    band: Band | None = None
    window: int | None = None
    bins: int | None = None


@dataclass(frozen=True)
class Plan:
    """A node is named by its first output. Sets and arrays keep their numbers whichever of them a plan uses.

    Attributes:
        nodes: The set on whose rows each packed node runs.
        guarded: For a node that a dead element could take to NaN, the array that tells the live ones.
        arrays: The shape of each array that a batch feeds, by its kind and number.
        columns: The indices of each GatherElements that takes fixed columns of a product of two stacks.
        devices: The feed has a row for each, so that a split of it splits every array evenly.
    """

    sets: Mapping[int, RowSet]
    nodes: Mapping[str, int]
    attentions: Mapping[str, AttentionForm]
    guarded: Mapping[str, int]
    arrays: Mapping[tuple[str, int], Dims]
    columns: Mapping[str, np.ndarray]
    devices: int


class Feed:
    """A plan's arrays as one int32 input, since each transfer to a device has its price."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._spans: dict[tuple[str, int], tuple[int, int]] = {}
        end = 0
        for key, shape in plan.arrays.items():
            start, end = end, end + -(-math.prod(shape) // plan.devices)
            self._spans[key] = start, end
        self.shape = plan.devices, end
        self._sizes = [(*span, math.prod(shape)) for span, shape in zip(self._spans.values(), plan.arrays.values())]

    def joined(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The input, from flat arrays in the order of the plan's."""
        whole, devices = np.empty(self.shape, np.int32), self.shape[0]
        for array, (start, end, size) in zip(arrays, self._sizes):
            whole[:, start:end] = array if devices == 1 else np.pad(array, (0, -size % devices)).reshape(devices, -1)
        return whole

    def parts(self, b: Builder) -> tuple[Variable, dict[tuple[str, int], Tensor]]:
        """A new input of the graph, and each array as a tensor."""
        whole = Variable(FEED, np.dtype(np.int32), self.shape)
        typed(whole, self.shape)
        parts = {}
        for key, (start, end) in self._spans.items():
            shape = self._plan.arrays[key]
            flat = b.Slice(b.Reshape(b.Slice(whole, [start], [end], [1]), [-1]), [0], [math.prod(shape)])
            parts[key] = typed(b.Reshape(flat, b.constant(shape, np.int64)), shape)
        return whole, parts
