"""Runs attention on packed rows as they lie, with whole sequences side by side under a block mask.

Between a projection and its attention, the examples and positions of a tensor become axes of their own, or parts of
one. Such a tensor is packed as [slots, ...], followed by its own axes with those two taken out.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...graph import Builder, Node, Tensor
from ...graph.attention import Operands, Settings, attend
from ...graph.schemas import is_random
from ...graph.traits import ELEMENTWISE, RESHAPES, integers, is_projection, is_static, sizes, typed
from .facts import permutation
from .masks import Dims
from .moves import Mover
from .plan import AttentionForm
from .rowwise import on_rows, row_operands

_MAX_DEPTH = 40


class _Place(NamedTuple):
    """The examples or the positions: `size` of them along `axis`, `step` apart."""

    axis: int
    step: int
    size: int


Places = tuple[_Place, ...]


class Binner:
    """For one set of rows. `packed` has the matrices of the tensors that are packed already."""

    def __init__(self, mover: Mover, packed: dict[Tensor, Tensor]) -> None:
        assert mover.set.bins is not None
        self._mover, self._bins, self._packed = mover, mover.set.bins, packed
        self._tokens: dict[tuple[object, ...], Tensor] = {}
        self._masks: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        self._attended: set[Tensor] = set()

    def attend(self, b: Builder, node: Node, form: AttentionForm, lengths: Tensor | None) -> Tensor:
        x, (examples, length, width) = Operands(*node.operands), vars(self._bins).values()
        places, count = (_Place(0, 1, examples), _Place(2, 1, length)), self._mover.set.capacity // width

        def binned(tensor: Tensor) -> Tensor:
            _, heads, _, size = sizes(tensor)
            rows = b.Reshape(self._of(b, tensor, places), [count, width, heads, size])
            return typed(b.Transpose(rows, perm=[0, 2, 1, 3]), (count, heads, width, size))

        if (key := (lengths, form.band)) not in self._masks:
            self._masks[key] = self._block_mask(b, form, lengths, count)
        mask, segments = self._masks[key]
        q, k, v = map(binned, x[:3])
        operands = Operands(q, k, v, mask=mask, segments=segments, ratio=x.ratio, training=x.training)
        y = attend(b, operands, replace(Settings(**node.attrs), causal=None, window=None, guard=None))
        _, heads, _, size = sizes(node.outputs[0])
        rows = b.Reshape(b.Transpose(y, perm=[0, 2, 1, 3]), [-1, heads * size])
        whole = b.Transpose(b.Reshape(self._mover.unpack(b, rows), [examples, length, heads, size]), perm=[0, 2, 1, 3])
        self._tokens[whole, places] = b.Reshape(rows, [-1, 1, heads, 1, size])
        self._attended.add(whole)
        return whole

    def _block_mask(self, b: Builder, form: AttentionForm, lengths: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
        """Which slots of a bin see which, and the example in each slot."""
        width, length = self._bins.width, np.int32(self._bins.length)
        rows = b.Reshape(self._mover.rows, [count, width])
        examples, positions = b.Div(rows, length), b.Mod(rows, length)
        is_key = b.Less(positions, b.Gather(b.Pad(lengths, [0, 1]), examples))
        shown = b.And(b.Equal(b.Unsqueeze(examples, [1]), b.Unsqueeze(examples, [2])), b.Unsqueeze(is_key, [1]))
        if form.band:
            ahead = b.Sub(b.Unsqueeze(positions, [1]), b.Unsqueeze(positions, [2]))
            shown = b.And(shown, b.And(b.GreaterOrEqual(ahead, form.band.low), b.LessOrEqual(ahead, form.band.high)))
        slots = np.arange(width)
        # A spare slot sees itself, since a softmax of nothing is NaN.
        is_alone = b.And(b.Equal(slots, slots[:, None]), b.Not(b.ReduceMax(shown, [-1])))
        mask = typed(b.Unsqueeze(b.Or(shown, is_alone), [1]), (count, 1, width, width))
        return mask, typed(examples, (count, width))

    def note(self, node: Node) -> None:
        """Takes note of a node that stays as it is."""
        if not self._attended.isdisjoint(node.inputs):
            self._attended.update(node.outputs)

    def rows(self, b: Builder, tensor: Tensor) -> Tensor | None:
        """The packed rows of a tensor that comes from an attention in these bins, without unpacking that."""
        dims = sizes(tensor)
        places = self._row_places(dims) if tensor in self._attended else None
        return b.Reshape(self._of(b, tensor, places), [-1, dims[-1]]) if places else None

    def _row_places(self, dims: Dims) -> Places | None:
        examples, length = self._bins.examples, self._bins.length
        is_a_row_each = math.prod(dims[:-1]) == examples * length
        return _located(dims, [(length * dims[-1], examples), (dims[-1], length)]) if is_a_row_each else None

    def _of(self, b: Builder, tensor: Tensor, places: Places, depth: int = 0) -> Tensor:
        """The packed form of a tensor. Each op that treats tokens one by one is done again, on packed operands."""
        if (tensor, places) not in self._tokens:
            node, dims = tensor.producer, sizes(tensor)
            if tensor in self._packed and places == self._row_places(dims):
                made: Sequence[Tensor] = [b.Reshape(self._packed[tensor], _packed_dims(dims, places))]
            elif node and depth < _MAX_DEPTH and is_static(node) and (again := self._again(b, node, places, depth + 1)):
                self._tokens.update(((output, places), each) for output, each in zip(node.outputs, again))
                return self._tokens[tensor, places]
            else:
                made = [self._gathered(b, tensor, dims, places)]
            self._tokens[tensor, places] = made[0]
        return self._tokens[tensor, places]

    def _again(self, b: Builder, node: Node, places: Places, depth: int) -> Sequence[Tensor] | None:
        if not node.inputs or is_random(node.kind):
            return None
        x, dims = node.inputs[0], sizes(node.outputs[0])
        if node.kind in RESHAPES:
            strides = [(place.step * math.prod(dims[place.axis + 1 :]), place.size) for place in places]
            before = _located(sizes(x), strides)
            return [b.Reshape(self._of(b, x, before, depth), _packed_dims(dims, places))] if before else None
        if node.kind == "Transpose":
            order = permutation(node)
            before = tuple(place._replace(axis=order[place.axis]) for place in places)
            return [b.Transpose(self._of(b, x, before, depth), perm=[0, *(axis + 1 for axis in order)])]
        if node.kind == "Gather" and not sizes(node.inputs[1]):
            axis = node.attrs.get("axis", 0) % len(sizes(x))
            before = tuple(place._replace(axis=place.axis + (place.axis >= axis)) for place in places)
            return [b.Gather(self._of(b, x, before, depth), node.inputs[1], axis=axis + 1)]
        if node.kind in ("Concat", "Slice", "Split"):
            return self._parted(b, node, places, depth)
        if node.kind == "RotaryEmbedding":
            return self._rotated(b, node, places, depth)
        if node.kind == "Expand":
            return [b.Expand(self._operand(b, x, dims, places, depth), [1, *_packed_dims(dims, places)[1:]])]
        if node.kind in ELEMENTWISE:
            positions: Sequence[int] = [k for k, tensor in enumerate(node.inputs) if tensor.name]
        elif (
            not (positions := row_operands(node)) or is_projection(node) or any(p.axis == len(dims) - 1 for p in places)
        ):
            return None
        operands = node.operands
        for position in positions:
            operands[position] = self._operand(b, node.inputs[position], dims, places, depth)
        return on_rows(b, node, operands, lambda: self._mover.is_used(b, len(dims) + 1))

    def _parted(self, b: Builder, node: Node, places: Places, depth: int) -> Sequence[Tensor] | None:
        rank = len(sizes(node.outputs[0]))
        axes = [
            axis % rank for axis in (integers(node, 3) or [] if node.kind == "Slice" else [node.attrs.get("axis", 0)])
        ]
        if not axes or any(place.axis in axes for place in places):
            return None
        operands, attrs = node.operands, dict(node.attrs)
        for position in range(len(operands) if node.kind == "Concat" else 1):
            operands[position] = self._of(b, node.inputs[position], places, depth)
        if node.kind == "Slice":
            operands[3] = b.constant([axis + 1 for axis in axes], node.inputs[1].dtype)
        else:
            attrs["axis"] = axes[0] + 1
        return b.node(node.op, operands, len(node.outputs), **attrs)

    def _rotated(self, b: Builder, node: Node, places: Places, depth: int) -> Sequence[Tensor] | None:
        """Each slot becomes an example of one token."""
        x, *tables = node.operands
        dims, of_tables = sizes(node.outputs[0]), (_Place(0, 1, places[0].size), _Place(1, 1, places[1].size))
        if x is None or places != (of_tables[0], of_tables[1]._replace(axis=len(dims) - 2)):
            return None
        if (dims[0], dims[-2]) != (self._bins.examples, self._bins.length):
            return None
        for position in [2] if len(tables) > 2 else [0, 1]:
            table = node.inputs[position + 1]
            full = (dims[0], dims[-2], *sizes(table)[2:])
            tables[position] = b.Squeeze(self._spread(b, table, full, of_tables), [1])
        rows = b.Squeeze(self._of(b, x, places, depth), [1])
        return [b.Unsqueeze(b.RotaryEmbedding(rows, *tables, **node.attrs), [1])]

    def _operand(self, b: Builder, tensor: Tensor, result: Dims, places: Places, depth: int) -> Tensor:
        """The packed form of what is broadcast to a result. One that is the same for all tokens stays as it is."""
        dims = (1,) * (len(result) - len(sizes(tensor))) + sizes(tensor)
        if all(dims[place.axis] == 1 for place in places):
            return tensor
        full = tuple(result[axis] if any(p.axis == axis for p in places) else size for axis, size in enumerate(dims))
        if full == sizes(tensor):
            return self._of(b, tensor, places, depth)
        return self._spread(b, tensor, full, places)

    def _spread(self, b: Builder, tensor: Tensor, dims: Dims, places: Places) -> Tensor:
        if (key := (tensor, dims, places)) not in self._tokens:
            self._tokens[key] = self._gathered(b, b.Expand(tensor, dims), dims, places)
        return self._tokens[key]

    def _gathered(self, b: Builder, tensor: Tensor, dims: Dims, places: Places) -> Tensor:
        parted: list[int] = []
        first = {}
        for axis, size in enumerate(dims):
            for place in sorted((each for each in places if each.axis == axis), key=lambda each: -each.step):
                parted += [size // (place.step * place.size), place.size]
                first[place], size = len(parted) - 1, place.step
            parted.append(size)
        order = [first[place] for place in places]
        moved = b.Transpose(
            b.Reshape(tensor, parted), perm=[*order, *(k for k in range(len(parted)) if k not in order)]
        )
        matrix = self._mover.pack(b, b.Reshape(moved, [self._mover.set.total, -1]))
        return b.Reshape(matrix, _packed_dims(dims, places))


def _located(dims: Dims, strides: Sequence[tuple[int, int]]) -> Places | None:
    """The places of runs with these strides and sizes in the flat tensor, if each lies within one axis."""
    places = []
    for stride, size in strides:
        after = [math.prod(dims[axis + 1 :]) for axis in range(len(dims))]
        fits = [k for k, each in enumerate(after) if stride % each == 0 and dims[k] % (stride // each * size) == 0]
        if not fits:
            return None
        places.append(_Place(fits[0], stride // after[fits[0]], size))
    return tuple(places)


def _packed_dims(dims: Dims, places: Places) -> list[int]:
    return [-1, *(size // math.prod(p.size for p in places if p.axis == axis) for axis, size in enumerate(dims))]
