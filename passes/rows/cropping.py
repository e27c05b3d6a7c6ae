"""Cuts the dead tail off an attention's queries and keys, and off the ops that make them and its bias."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...graph import Builder, Node, Tensor
from ...graph.attention import Operands, Settings, attend
from ...graph.schemas import is_random
from ...graph.traits import ELEMENTWISE, RESHAPES, is_static, sizes, typed
from .facts import permutation
from .plan import AttentionForm
from .rowwise import row_operands

_MAX_DEPTH = 32


class Cropper:
    """Layers that share a mask or a bias share its short form too. `columns` is the plan's."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self._columns = columns
        self._cuts: dict[tuple[Tensor, int, int], Tensor] = {}
        self._masks: dict[Tensor, Tensor] = {}

    def attend(self, b: Builder, node: Node, form: AttentionForm, lengths: Tensor | None) -> Tensor:
        x, settings = Operands(*node.operands), Settings(**node.attrs)
        q, k, v = (self._cut(b, each, n, sizes(each)[3]) for each, n in zip(x, (form.queries, form.keys, form.keys)))
        if form.lengths is None:
            bias, mask, keep = (each and self._cut(b, each, form.queries, form.keys) for each in x[3:6])
            if mask and not settings.guard and form.keys < sizes(x.k)[2]:
                mask = self._never_emptied(b, mask, x.mask, form.queries)
            short = x._replace(q=q, k=k, v=v, bias=bias, mask=mask, keep=keep)
        else:
            lengths = None if form.window else typed(b.Min(lengths, np.int32(form.keys)), sizes(x.q)[:1])
            short = Operands(q, k, v, lengths=lengths)
            settings = replace(settings, causal=form.band and 1, window=form.window, guard=None)
        y, missing = attend(b, short, settings), sizes(x.q)[2] - form.queries
        return b.Pad(y, [0, missing], None, [2]) if missing else y

    def _never_emptied(self, b: Builder, short: Tensor, whole: Tensor, queries: int) -> Tensor:
        """A dead query may have lost all its keys, and its NaN would reach the gradient of the values."""
        if short not in self._masks:
            whole = _sliced(b, whole, queries, sizes(whole)[-1]) if sizes(whole) else whole
            now, before = (
                b.Equal(b.ReduceMax(each, [-1] if sizes(whole) else None), -np.inf) for each in (short, whole)
            )
            self._masks[short] = typed(b.Where(b.And(now, b.Not(before)), 0, short), sizes(short))
        return self._masks[short]

    def _cut(self, b: Builder, tensor: Tensor, rows: int, columns: int, depth: int = 0) -> Tensor:
        """The tensor with no more than these along its last two axes, made from short operands where that can be."""
        dims = _shortened(sizes(tensor), rows, columns)
        if dims == sizes(tensor):
            return tensor
        if (tensor, rows, columns) not in self._cuts:
            node = tensor.producer if depth < _MAX_DEPTH else None
            again = self._again(b, node, dims, depth + 1) if node and is_static(node) and len(dims) > 1 else None
            self._cuts[tensor, rows, columns] = typed(again, dims) if again else _sliced(b, tensor, rows, columns)
        return self._cuts[tensor, rows, columns]

    def _again(self, b: Builder, node: Node, dims: tuple[int, ...], depth: int) -> Tensor | None:
        (rows, columns), rank = dims[-2:], len(dims)

        def cut(position: int, rows: int, columns: int) -> Tensor:
            return self._cut(b, node.inputs[position], rows, columns, depth)

        if node.kind in ELEMENTWISE and not is_random(node.kind):
            operands = [tensor and cut(k, rows, columns) for k, tensor in enumerate(node.operands)]
            return b.node(node.op, operands, **node.attrs)[0]
        if node.kind == "Expand":
            return b.Expand(cut(0, rows, columns), dims)
        if not node.inputs or len(first := sizes(node.inputs[0])) < 2:
            return None
        if node.kind in RESHAPES and first[-2:] == sizes(node.outputs[0])[-2:]:
            return b.Reshape(cut(0, rows, columns), dims)
        is_along_rows = (
            node.kind in ("Concat", "Slice") and row_operands(node) and columns == sizes(node.outputs[0])[-1]
        )
        if is_along_rows:  # as in a rotary embedding
            parts = [cut(k, rows, sizes(node.inputs[k])[-1]) for k in row_operands(node)]
            return b.node(node.op, [*parts, *node.operands[len(parts) :]], **node.attrs)[0]
        if node.kind == "Transpose" and permutation(node)[-2:] == (rank - 1, rank - 2):
            return b.Transpose(cut(0, columns, rows), **node.attrs)
        product, taken = node.inputs[0].producer, self._columns.get(node.outputs[0].name)
        if taken is not None and product is not None and product.kind == "MatMul":
            # Short sequences use few of a table's relative positions.
            taken, (left, right) = taken[..., :rows, :columns] % first[-1], product.inputs
            used = b.Slice(right, [int(taken.min())], [int(taken.max()) + 1], [-1])
            scores = b.MatMul(self._cut(b, left, rows, sizes(left)[-1], depth), used)
            return b.GatherElements(scores, b.Expand((taken - taken.min()).astype(np.int32), dims), axis=-1)
        if node.kind == "GatherElements" and node.attrs.get("axis", 0) in (-1, rank - 1):
            return b.GatherElements(cut(0, rows, first[-1]), cut(1, rows, columns), axis=-1)
        if node.kind == "MatMul" and len(sizes(node.inputs[1])) > 1:
            return b.MatMul(cut(0, rows, first[-1]), cut(1, first[-1], columns))
        return None


def _shortened(dims: tuple[int, ...], rows: int, columns: int) -> tuple[int, ...]:
    return tuple(map(min, dims, (*dims[:-2], rows, columns)[-len(dims) :]))


def _sliced(b: Builder, tensor: Tensor, rows: int, columns: int) -> Tensor:
    dims = _shortened(sizes(tensor), rows, columns)
    return tensor if dims == sizes(tensor) else typed(b.Slice(tensor, [0] * len(dims), dims), dims)
