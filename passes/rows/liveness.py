"""Works back from the outputs to the elements of each tensor that can affect them.

A dead element may hold any finite value. An op with no rule here keeps all its inputs live.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import ELEMENTWISE, REDUCTIONS, RESHAPES, integers, is_projection, is_static, mixed_axes, sizes
from . import masks
from .facts import Facts, permutation
from .formulas import Formulas, Value

# Gives the live elements of the input at a position, from those of the first output. None means all of them.
Rule = Callable[["Liveness", Node, int, Value], Value | None]

_RULES: dict[str, Rule] = {}


class Liveness:
    """Formulas for the live elements of each tensor that comes after a projection, as only those can save work."""

    def __init__(self, model: Model, formulas: Formulas) -> None:
        self.do = formulas
        self.facts = Facts(model, formulas)
        self.live: dict[Tensor, Value] = {}
        self._followed: set[Tensor] = set()
        for node in model.graph.nodes:
            if not self._followed.isdisjoint(node.reads()) or (is_static(node) and is_projection(node)):
                self._followed.update(node.outputs)
        for tensor in model.graph.outputs:
            self._mark(tensor, None)
        for node in reversed(model.graph.nodes):
            self._visit(node)

    def of(self, tensor: Tensor) -> Value:
        return self.live.get(tensor, masks.full(tensor.rank or 0, False))

    def _visit(self, node: Node) -> None:
        rule = _RULES.get(node.kind)
        if (
            rule is None
            or not is_static(node)
            or (node.kind != "Split" and any(t in self.live for t in node.outputs[1:]))
        ):
            for tensor in node.reads():
                self._mark(tensor, None)
            return
        for position, tensor in enumerate(node.inputs):
            if tensor in self._followed:
                live = self.of(node.outputs[0])
                if (node, tensor) in self.facts.ignored:
                    live = self.do(masks.without, live, self.facts.ignored[node, tensor])
                self._mark(tensor, rule(self, node, position, live))

    def _mark(self, tensor: Tensor, live: Value | None) -> None:
        live = masks.full(tensor.rank or 0) if live is None else live
        self.live[tensor] = self.do(masks.union, self.live[tensor], live) if tensor in self.live else live


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


@_rule(*ELEMENTWISE, "Expand")
def _broadcast(state: Liveness, node: Node, position: int, live: Value) -> Value:
    return state.do(masks.unbroadcast, live, sizes(node.inputs[position]))


@_rule("Mul")
def _product(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    if (zeros := _zeros_of_other(state, node, position)) is not None:
        live = state.do(masks.without, live, zeros)
    return _broadcast(state, node, position, live)


def _zeros_of_other(state: Liveness, node: Node, position: int) -> Value | None:
    """The other factor's zeros, unless this one has its own: two zeros must not both count on the other."""
    own, other = node.inputs[position], node.inputs[1 - position]
    return state.facts.zeros(other) if other in state.facts.known or state.facts.zeros(own) is None else None


@_rule("Where")
def _choice(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    if position and node.inputs[0] in state.facts.known:
        live = state.do(masks.both if position == 1 else masks.without, live, state.facts.value(node.inputs[0]))
    return _broadcast(state, node, position, live)


@_rule("MatMul")
def _matrix_product(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    if min(len(sizes(tensor)) for tensor in node.inputs) < 2:
        return None
    own_axis, other_axis = (-2, -1) if position == 0 else (-1, -2)
    needed = state.do(masks.spread, live, (other_axis,))
    if (zeros := _zeros_of_other(state, node, position)) is not None:
        used = state.do(masks.without, state.do(masks.spread, live, (own_axis,)), zeros)
        needed = state.do(_contracted, needed, state.do(masks.spread, used, (other_axis,)))
    return _broadcast(state, node, position, needed)


def _contracted(needed: np.ndarray, used: np.ndarray) -> np.ndarray:
    return needed & used.swapaxes(-1, -2)


@_rule("Gemm")
def _gemm(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    if position == 2:
        return _broadcast(state, node, position, live)
    return state.do(masks.spread, live, (-1,)) if position == 0 and is_projection(node) else None


@_rule(*REDUCTIONS, "Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization", "Softmax")
def _mixing(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    if position or (axes := mixed_axes(node)) is None:
        return None
    if node.kind in REDUCTIONS:
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(sizes(node.inputs[0])))
        return state.do(masks.reshaped, live, sizes(node.outputs[0]), kept)
    return state.do(masks.spread, live, axes)


@_rule(*RESHAPES)
def _reshape(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    return None if position else state.do(masks.reshaped, live, sizes(node.outputs[0]), sizes(node.inputs[0]))


@_rule("Transpose")
def _transpose(state: Liveness, node: Node, position: int, live: Value) -> Value:
    return state.do(masks.transposed, live, tuple(np.argsort(permutation(node)).tolist()))


@_rule("Concat")
def _concat(state: Liveness, node: Node, position: int, live: Value) -> Value:
    axis = node.attrs["axis"]
    return state.do(masks.section, live, axis, *_extents(node.inputs, axis)[position])


@_rule("Split")
def _split(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    dims = sizes(node.inputs[0])
    if position or not all(tensor.name for tensor in node.outputs):
        return None
    axis = node.attrs.get("axis", 0) % len(dims)
    result: Value = masks.full(len(dims), False)
    for part, extent in zip(node.outputs, _extents(node.outputs, axis)):
        result = state.do(masks.union, result, _taken(state, state.of(part), dims, axis, range(*extent)))
    return result


@_rule("Slice")
def _slice(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    starts, ends, axes, steps = (integers(node, k) for k in range(1, 5))
    if position or starts is None or ends is None or axes is None or steps is None:
        return None
    dims = sizes(node.inputs[0])
    for start, end, axis, step in zip(starts, ends, axes or itertools.count(), steps or itertools.repeat(1)):
        live = _taken(state, live, dims, axis % len(dims), range(dims[axis])[max(start, -dims[axis]) : end : step])
    return live


def _taken(state: Liveness, live: Value, dims: Sequence[int], axis: int, positions: range) -> Value:
    if axis == len(dims) - 1:  # columns are never dropped, and tracking them would make every mask a full tensor
        return state.do(masks.spread, live, (axis,))
    return state.do(masks.placed, live, axis, dims[axis], positions)


def _extents(parts: Sequence[Tensor], axis: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(sizes(part)[axis] for part in parts)]))


@_rule("Gather")
def _gather(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    x, indices = node.inputs
    if position or indices not in state.facts.known:
        return None
    axis = node.attrs.get("axis", 0) % len(sizes(x))
    return state.do(masks.placed, live, axis, sizes(x)[axis], state.facts.exact(indices))


@_rule("GatherND")
def _gather_nd(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    x, indices = node.inputs
    if position or indices not in state.facts.known or node.attrs.get("batch_dims"):
        return None
    return state.do(_at_coordinates, live, sizes(x), state.facts.exact(indices))


def _at_coordinates(live: np.ndarray, dims: masks.Dims, indices: np.ndarray) -> np.ndarray:
    indexed, rest = dims[: indices.shape[-1]], live.shape[indices.ndim - 1 :]
    return masks.marked((*indexed, *rest), tuple(np.moveaxis(indices % indexed, -1, 0)), live)


@_rule("GatherElements")
def _gather_elements(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    x, indices = node.inputs
    axis = node.attrs.get("axis", 0) % len(sizes(x))
    aligned = all(k == axis or a == b for k, (a, b) in enumerate(zip(sizes(x), sizes(indices))))
    if position or not aligned:
        return None
    if axis == len(sizes(x)) - 1 or indices not in state.facts.known:
        return state.do(masks.spread, live, (axis,))
    return state.do(_along_axis, live, axis, sizes(x)[axis], state.facts.value(indices))


def _along_axis(live: np.ndarray, axis: int, size: int, indices: np.ndarray) -> np.ndarray:
    live, indices = np.broadcast_arrays(live, indices)
    grid: list[Any] = list(np.indices(live.shape, sparse=True))
    grid[axis] = indices % size
    return masks.marked((*live.shape[:axis], size, *live.shape[axis + 1 :]), tuple(grid), live)


@_rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss(state: Liveness, node: Node, position: int, live: Value) -> Value | None:
    labels = node.inputs[1]
    if position or "ignore_index" not in node.attrs or labels not in state.facts.known:
        return None
    return state.do(_labelled, state.facts.exact(labels), node.attrs["ignore_index"])


def _labelled(labels: np.ndarray, ignored: int) -> np.ndarray:
    return masks.compact(np.expand_dims(labels != ignored, 1))
