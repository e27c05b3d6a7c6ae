"""Rewrites a static graph so that the planned nodes run on packed rows."""

from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Model, Node, Tensor, Variable, prune, rewrite
from ...graph.traits import REDUCTIONS, RESHAPES, is_projection, sizes
from ..gradients.registry import Terms, gradient
from ..pipeline.base import Pass
from ..pipeline.syntax import format_pass
from .cropping import crop
from .planning import Plan, input_names
from .rowwise import LOSSES, row_count, row_operands, rows_of


@dataclass
class EliminateDeadRows(Pass, named=False):
    """Applies a plan from `RowPlanner`. The graph gains two inputs for each set of rows, which the planner fills."""

    plan: Plan

    name = "eliminate-dead-rows"

    def apply(self, model: Model) -> None:
        crop(model, self.plan.crops)
        packer = _Packer(self.plan)
        model.graph.inputs += [tensor for pair in packer.indices for tensor in pair]
        rewrite(model, packer.pack)
        prune(model)

    def __str__(self) -> str:
        rows = [f"{each.capacity}/{each.total}" for each in self.plan.sets]
        attention = dict.fromkeys(f"{queries}x{keys}" for _, (queries, keys) in self.plan.crops)
        return format_pass(self.name, {"rows": rows, "attention": list(attention)})


class _Packer:
    """Unpacks every packed result, and lets packed readers skip that step. What nothing reads is pruned afterwards."""

    def __init__(self, plan: Plan) -> None:
        self._sets = plan.sets
        self._assigned = dict(plan.nodes)
        self._packed: dict[tuple[Tensor, int], Tensor] = {}
        self.indices = [
            [_index_input(name, size) for name, size in zip(input_names(index), (each.capacity, each.total))]
            for index, each in enumerate(plan.sets)
        ]

    def pack(self, b: Builder, node: Node) -> list[Tensor | None] | None:
        index = self._assigned.pop(node.outputs[0].name, None)
        if index is None:
            return None
        rows, slots = self.indices[index]
        leading, positions = sizes(rows_of(node))[:-1], row_operands(node)
        operands = node.operands
        for position, tensor in enumerate(node.inputs):
            if position in positions:
                operands[position] = self._rows(
                    b, tensor, sizes(tensor)[:-1] if node.kind in RESHAPES else leading, index
                )
            elif len(tensor.dims or ()) > 2:
                operands[position] = b.Reshape(tensor, [sizes(tensor)[-1]])
        if node.kind in LOSSES:
            operands[1] = b.Where(_is_own(b, rows, slots), b.Gather(node.inputs[1], rows), node.attrs["ignore_index"])
            return b.node(node.op, operands, **node.attrs)
        results: list[Tensor | None] = []
        for output, packed in zip(node.outputs, _on_matrices(b, node, operands)):
            results.append(b.Reshape(_move_rows(b, packed, slots, rows), sizes(output)) if output.name else None)
            if results[-1] and packed:
                self._packed[results[-1], index] = packed
        return results

    def _rows(self, b: Builder, tensor: Tensor, leading: tuple[int, ...], index: int) -> Tensor:
        if (tensor, index) in self._packed:
            return self._packed[tensor, index]
        total, width = self._sets[index].total, sizes(tensor)[-1]
        is_whole = row_count(tensor) == total
        whole = tensor if is_whole else b.Expand(tensor, [*leading, width])
        packed = _move_rows(b, b.Reshape(whole, [total, width]), *self.indices[index])
        if is_whole:
            self._packed[tensor, index] = packed
        return packed


def _on_matrices(b: Builder, node: Node, operands: list[Tensor | None]) -> list[Tensor | None]:
    """The node again, for inputs that have two axes."""
    attrs = dict(node.attrs)
    if node.kind in RESHAPES:
        return operands[:1]
    if node.kind in REDUCTIONS:
        operands = [operands[0], b.constant([-1])]
    elif node.kind == "Slice":
        operands[3] = b.constant([-1], node.inputs[1].dtype)
    elif "axis" in attrs and not is_projection(node):
        attrs["axis"] = -1
    return b.node(node.op, operands, len(node.outputs), **attrs)


def _index_input(name: str, size: int) -> Variable:
    tensor = Variable(name, np.dtype(np.int32), (size,))
    tensor.dims = (size,)
    return tensor


def _move_rows(b: Builder, x: Tensor | None, sources: Tensor, destinations: Tensor) -> Tensor:
    """Row `sources[i]` of `x` for each i. `destinations` is the way back, so the gradient needs no scatter."""
    assert x is not None
    (moved,) = b.kernel("MoveRows", lambda b, x, sources, _: [b.Gather(x, sources)], [x, sources, destinations])
    moved.dtype = x.dtype
    return moved


def _is_own(b: Builder, sources: Tensor, destinations: Tensor) -> Tensor:
    """False for the entries of `sources` that only repeat a row to fill a gap."""
    positions = b.Range(np.int32(0), np.int32(sizes(sources)[0]), np.int32(1))
    return b.Equal(b.Gather(destinations, sources), positions)


@gradient("suture.MoveRows", operands=[0])
def _move_back(b: Builder, dy: Tensor, y: Tensor, x: Tensor, sources: Tensor, destinations: Tensor) -> Terms:
    # A repeated row is dead, so its cotangent is zero.
    keep = b.Unsqueeze(_is_own(b, destinations, sources), [1])
    return lambda: b.Where(keep, _move_rows(b, dy, destinations, sources), 0)
