"""Follows the first axis of some inputs through a graph, to tell a batch from a sequence."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from .edit import constant_of
from .ir import Model, Node, Tensor, is_fixed
from .traits import LOSSES, READS_ONLY_THE_SHAPE, RESHAPES, axis_map

_RECURRENT = {"GRU", "LSTM", "RNN"}
# These leave an axis alone if its size stays. The number is that of the operand that spells out the result's shape.
_RESIZING = {"Attention": None, "CastLike": None, "Expand": 1, "Pad": None, "Resize": 3, "Split": None, "Tile": None}


@dataclass
class BatchAxis:
    """Where the axis goes.

    Attributes:
        axes: Its place in each tensor that it could be followed to.
        mixer: A node whose result for one index along it depends on another, if one was found.
        is_free: Whether the graph is proved to hold for any size of it, once the operands in `spelled` have that size.
        spelled: The operands that give a result's shape, each as a node and a position.
    """

    size: int
    axes: dict[Tensor, int] = field(default_factory=dict)
    mixer: Node | None = None
    is_free: bool = True
    spelled: list[tuple[Node, int]] = field(default_factory=list)


def follow_batch(model: Model, inputs: Iterable[Tensor], size: int) -> BatchAxis:
    """For a normalized model with inferred types, whose `inputs` have a first axis of this size."""
    batch = BatchAxis(size, dict.fromkeys(inputs, 0))
    for node in model.graph.nodes:
        if node.kind in READS_ONLY_THE_SHAPE or batch.axes.keys().isdisjoint(node.reads()):
            continue
        has_ranks = all(tensor.dims is not None for tensor in (*node.inputs, node.outputs[0]) if tensor.name)
        found = _step(batch, node) if has_ranks and not node.graphs else []
        batch.axes.update((tensor, axis) for tensor, axis in zip(node.outputs, found) if tensor.name)
        batch.is_free &= bool(found)
    return batch


def _step(batch: BatchAxis, node: Node) -> list[int]:
    """The axis in each of the node's outputs. Empty if it is lost or mixed."""
    given = {k: batch.axes[tensor] for k, tensor in enumerate(node.inputs) if tensor in batch.axes}
    axis = given.get(0)
    if node.kind in _RECURRENT and axis is not None:
        is_batch_major = bool(node.attrs.get("layout"))
        if axis != (not is_batch_major):
            batch.mixer = batch.mixer or node  # even one step at a time, which would lose the state
            return []
        batch.is_free &= all(tensor in batch.axes for tensor in node.inputs[4:7] if tensor.name)
        return [0, 0, 0] if is_batch_major else [2, 1, 1]
    if node.kind == "BatchNormalization" and given == {0: 0}:
        return [0]
    if node.kind in RESHAPES and axis is not None:
        return _reshaped(batch, node, axis)
    if node.kind == "Gather" and len(given) == 1:
        along, rank = node.attrs.get("axis", 0) % (node.inputs[0].rank or 1), node.inputs[1].rank or 0
        if axis == along:
            return _mixed(batch, node)
        return [along + given[1] if axis is None else axis if axis < along else axis + rank - 1]
    if node.kind == "CumSum" and axis is not None and (axes := _integers(node, 1)):
        return _mixed(batch, node) if axes[0] % (node.inputs[0].rank or 1) == axis else [axis]
    if node.kind in _RESIZING and axis is not None:
        before, after = node.inputs[0].dims or (), node.outputs[0].dims or ()
        if len(before) != len(after) or after[axis] != before[axis]:
            return []
        if (position := _RESIZING[node.kind]) and position < len(node.inputs) and node.inputs[position].name:
            batch.spelled.append((node, position))
        batch.is_free &= node.kind != "Attention" and "axes" not in node.attrs
        batch.is_free &= node.kind != "Split" or node.attrs.get("axis", 0) % len(before) != axis
        return [axis] * len(node.outputs)
    return _mapped(batch, node, given)


def _mapped(batch: BatchAxis, node: Node, given: dict[int, int]) -> list[int]:
    if (axes := axis_map(node, settings=lambda position: _integers(node, position))) is None:
        return []
    labels = {axes.inputs[k][axis] if k < len(axes.inputs) else None for k, axis in given.items()}
    label = labels.pop()
    if labels or label is None or label >= axes.rank:
        return _mixed(batch, node)
    for k, axis in axes.members(label):
        is_broadcast = (node.inputs[k].dims or ())[axis] == 1 and node.kind != "Concat"
        batch.is_free &= k in given or is_broadcast
    return [label]


def _mixed(batch: BatchAxis, node: Node) -> list[int]:
    # A model may end in its own loss. And code that was traced with one example often just drops the axis.
    is_total = node.kind in LOSSES or all(size == 1 for size in node.outputs[0].dims or ())
    if batch.size > 1 and not is_total:
        batch.mixer = batch.mixer or node
    return []


def _reshaped(batch: BatchAxis, node: Node, axis: int) -> list[int]:
    before, after = node.inputs[0].dims or (), node.outputs[0].dims or ()
    if node.kind in ("Squeeze", "Unsqueeze") and (named := _integers(node, 1)):
        rank = max(len(before), len(after))
        others = [k for k in range(rank) if k not in named and k - rank not in named]
        return [others[axis]] if node.kind == "Unsqueeze" else [others.index(axis)] if axis in others else []
    if node.kind == "Reshape":
        batch.spelled.append((node, 1))
    else:
        batch.is_free &= node.kind == "Flatten" and node.attrs.get("axis", 1) == 1 and axis == 0
    for place, size in enumerate(after):
        if not is_fixed(before[:axis]) or not is_fixed(after[: place + 1]):
            break
        is_there = math.prod(after[:place]) == math.prod(before[:axis])
        if is_there and (size == batch.size or (batch.size > 1 and size % batch.size == 0)):
            batch.is_free &= size == batch.size  # else it leads an axis that it shares with the next ones
            return [place]
    return []


def _integers(node: Node, position: int) -> list[int] | None:
    if position >= len(node.inputs) or not node.inputs[position].name:
        return []
    stored = constant_of(node.inputs[position])
    return None if stored is None else stored.values.ravel().tolist()
