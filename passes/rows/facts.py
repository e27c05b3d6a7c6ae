"""What can be known before a batch runs: the tensors that follow from its inputs alone, and exact zeros."""

import operator
from collections.abc import Callable

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import ELEMENTWISE, PRODUCTS, RESHAPES, is_static, literal, sizes
from ...graph.weightless import weightless_tensors
from . import masks
from .formulas import Fact, Fixed, Formulas, Function

# A softmax weight is exactly zero where a mask lies this far below the row's highest entry, provided that the scores
# themselves are under a tenth of it. The -10,000 of older exports proves nothing: scores can reach that.
BLOCKING_GAP = 5e8

# Gives the function that computes a node's outputs from NumPy arrays, with None for an omitted one.
HostRules = Callable[[Node], Function]

# With constant settings, these only rearrange their first input.
_MOVES = {"Gather", "GatherElements", "GatherND", "Slice", "Split", "Tile"}
# Ops whose results are scores. Any other unknown term might hide a second mask.
_SCORES = PRODUCTS | {"Tanh"}


class Facts:
    """One forward sweep over a static graph.

    Attributes:
        known: The tensors that need no weight and no heavy op.
        ignored: For an input of a node, the elements of the node's output where a softmax's mask drowns that input.
    """

    def __init__(self, model: Model, formulas: Formulas, host_rules: HostRules) -> None:
        self._do = formulas
        self._host_rules = host_rules
        self._outputs = set(model.graph.outputs)
        self._values: dict[Tensor, Fact] = {}
        self._zeros: dict[Tensor, Fact] = {}
        self.known = weightless_tensors(model)
        self.ignored: dict[tuple[Node, Tensor], Fact] = {}
        for node in model.graph.nodes:
            if node.outputs[0] not in self.known and is_static(node) and (zeros := self._zeros_of_output(node)):
                self._zeros[node.outputs[0]] = zeros

    def value(self, tensor: Tensor) -> Fact:
        """The value of a known tensor."""
        pending = [tensor]
        while pending:
            node = pending[-1].producer
            missing = [
                each for each in (node.inputs if node else ()) if each in self.known and each not in self._values
            ]
            if missing:
                pending += missing
            elif (each := pending.pop()) not in self._values:
                self._values[each] = self._computed(node, each) if node else self._do.input(each.name, sizes(each))
        return self._values[tensor]

    def _computed(self, node: Node, tensor: Tensor) -> Fact:
        do, dims = self._do, sizes(tensor)
        if node.kind == "Constant":
            return do.fixed(literal(tensor))
        operands = [self._values.get(each) for each in node.inputs]
        x = self._values[node.inputs[0]]
        if node.kind in RESHAPES:
            return do.moved(x, masks.reshaped, sizes(node.inputs[0]), dims)
        if node.kind == "Transpose":
            return do.moved(x, masks.transposed, permutation(node))
        if (same := self._copied(node, operands)) is not None:
            return do.moved(same, masks.with_rank, len(dims))
        if node.kind == "CastLike" or (node.kind == "Cast" and _is_exact(node.inputs[0].dtype, tensor.dtype)):
            return do.map(do.once(tensor.dtype, lambda: operator.methodcaller("astype", tensor.dtype)), x)
        if node.kind in ELEMENTWISE and all(operands):
            return do.map(self._rule(node, tensor, None), *map(self._values.__getitem__, node.inputs))
        whole = self._rule(node, tensor, tuple(each.dims for each in node.inputs))
        are_set = all(each is None or isinstance(each, Fixed) for each in operands[1:])
        if node.kind in _MOVES and are_set:
            return do.moved(x, _moved, whole, *operands[1:])
        if node.kind == "Pad" and are_set and node.attrs.get("mode", "constant") == "constant":
            # As shifted labels are. NumPy's own padding is several times slower than a choice.
            pads, filling, axes = (*operands[1:], None, None)[:3]
            settings = (pads, None, axes) if axes else (pads,)
            is_own, moved = do.fixed(_moved(np.ones((), bool), whole, *settings)), do.moved(x, _moved, whole, *settings)
            filling = do.moved(filling or do.fixed(np.zeros((), tensor.dtype)), masks.with_rank, 0)
            return do.call(np.where, is_own, moved, filling, shape=np.broadcast_shapes(is_own.shape, moved.shape))
        if node.kind == "Trilu" and are_set:
            triangle = _moved(
                np.ones((), bool),
                self._rule(node, tensor, (dims[-2:], *(t.dims for t in node.inputs[1:]))),
                *operands[1:],
            )
            return do.map(np.where, do.fixed(triangle), x, do.fixed(np.zeros((), tensor.dtype)))
        return do.call(whole, *operands, shape=dims)

    def _copied(self, node: Node, operands: list[Fact | None]) -> Fact | None:
        """The operand whose elements the node only hands on."""
        is_alike = sizes(node.inputs[0]) == sizes(node.outputs[0]) and node.inputs[0].dtype == node.outputs[0].dtype
        first, second = ((each.values if isinstance(each, Fixed) else None) for each in (*operands, None)[:2])
        if node.kind in ("Expand", "Identity") or (node.kind in ("Cast", "CastLike") and is_alike):
            return operands[0]
        if node.kind == "Pad" and second is not None and not second.any():
            return operands[0]
        if node.kind == "Where" and first is not None and first.size == 1:
            return operands[1 if first.item() else 2]
        if node.kind == "ScatterND" and second is not None and sizes(node.inputs[2]) == sizes(node.outputs[0]):
            # How an exporter writes an assignment to a whole tensor.
            grid = np.indices(sizes(node.inputs[1])[:-1], sparse=True)
            is_whole = len(grid) == second.shape[-1] and all((second[..., k] == at).all() for k, at in enumerate(grid))
            return operands[2] if is_whole and node.attrs.get("reduction", "none") == "none" else None
        return None

    def _rule(self, node: Node, output: Tensor, shapes: tuple[masks.Dims | None, ...] | None) -> Function:
        """One function for all nodes that are alike. With `shapes`, it takes its operands in their compact form."""
        position = node.outputs.index(output)

        def make() -> Function:
            rule = self._host_rules(node)

            def apply(*operands: np.ndarray | None) -> np.ndarray:
                if shapes is not None:
                    operands = tuple(x if x is None else np.broadcast_to(x, dims) for x, dims in zip(operands, shapes))  # type: ignore[arg-type]
                results = rule(*operands)
                return np.asarray(results[position] if type(results) is tuple else results)

            return apply

        attrs = {
            name: value.values.tobytes() if hasattr(value, "weight") else value for name, value in node.attrs.items()
        }
        return self._do.once((node.kind, repr(attrs), output.dtype, position, len(node.outputs), shapes), make)

    def zeros(self, tensor: Tensor) -> Fact | None:
        """The elements that are zero whatever the weights are, or None if none can be."""
        if tensor not in self.known:
            return self._zeros.get(tensor)
        zeros = self._do.map(np.logical_not, self.value(tensor))
        return None if isinstance(zeros, Fixed) and not zeros.values.any() else zeros

    def _zeros_of_output(self, node: Node) -> Fact | None:
        if node.kind == "Softmax":
            return self._blocked(node)
        if not any(tensor in self._zeros for tensor in node.inputs):
            return None
        x, y = node.inputs[0], node.outputs[0]
        if node.kind == "Where":
            first, second = map(self.zeros, node.inputs[1:])
            zeros = first and second and self._do.map(np.logical_and, first, second)
        elif node.kind == "Mul":
            zeros = self._zeros.get(x, self._zeros.get(node.inputs[1]))
        elif x not in self._zeros:
            return None
        elif node.kind in RESHAPES:
            zeros = self._do.moved(self._zeros[x], masks.reshaped, sizes(x), sizes(y))
        elif node.kind == "Transpose":
            zeros = self._do.moved(self._zeros[x], masks.transposed, permutation(node))
        else:
            zeros = self._zeros[x] if node.kind in ("Cast", "Dropout", "Identity") else None
        return zeros and self._do.moved(zeros, masks.with_rank, len(sizes(y)))

    def _blocked(self, softmax: Node) -> Fact | None:
        """For a softmax that is no part of an attention op, such as one that pools tokens."""
        x = softmax.inputs[0]
        edges: list[tuple[Node, Tensor]] = []
        offset = self._offset(softmax, x, edges)
        if offset is None or edges == [(softmax, x)]:
            return None
        offset = self._do.moved(offset, masks.with_rank, len(sizes(x)))
        blocked = self._do.call(_far_below, offset, softmax.attrs.get("axis", -1), shape=offset.shape)
        for node, scores in edges:
            self.ignored[node, scores] = self._do.moved(blocked, masks.reshaped, sizes(x), sizes(node.outputs[0]))
        return blocked

    def _offset(self, reader: Node, tensor: Tensor, edges: list[tuple[Node, Tensor]], depth: int = 0) -> Fact | None:
        """The known term that `tensor` adds to some scores. Where those enter is added to `edges`."""
        if tensor in self.known:
            return self.value(tensor)
        if _is_scores(tensor):
            edges.append((reader, tensor))
            return self._do.fixed(np.zeros((), tensor.dtype))
        node = tensor.producer
        is_private = len(tensor.outputs) == 1 and tensor not in self._outputs
        if node is None or not is_private or depth > 16 or not is_static(node):
            return None
        if node.kind == "Where" and node.inputs[0] not in self.known:
            return None
        if node.kind not in ("Add", "Cast", "Div", "Max", "Mul", "Where", *RESHAPES):
            return None
        operands = node.inputs[:1] if node.kind in RESHAPES else node.inputs
        if any(np.prod(sizes(t)) != np.prod(sizes(tensor)) for t in operands if t not in self.known):
            return None  # broadcast scores would no longer line up with the softmax's elements
        if node.kind in ("Div", "Mul") and not _is_mild_scale(node.inputs[1]):
            return None
        terms = [term for operand in operands if (term := self._offset(node, operand, edges, depth + 1))]
        if len(terms) < len(operands):
            return None
        if node.kind in RESHAPES:
            return self._do.moved(terms[0], masks.reshaped, sizes(operands[0]), sizes(tensor))
        return self._do.map(self._rule(node, tensor, None), *terms)


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(len(sizes(transpose.inputs[0])))))


def _moved(x: np.ndarray, rule: Function, *settings: Fact | None) -> np.ndarray:
    return rule(x, *(each.values if isinstance(each, Fixed) else None for each in settings))


def _is_exact(old: np.dtype, new: np.dtype) -> bool:
    """Whether NumPy's own conversion is ONNX's, which spares a batch the many calls of the rule."""
    return old.kind in "biu" and new in (bool, np.int32, np.int64, np.float32)


def _is_scores(tensor: Tensor) -> bool:
    node = tensor.producer
    while node is not None:
        if node.kind in ("Cast", "Transpose", *RESHAPES) or (
            node.kind in ("Div", "Mul") and _is_mild_scale(node.inputs[1])
        ):
            node = node.inputs[0].producer
        else:
            return node.kind in _SCORES
    return False


def _is_mild_scale(tensor: Tensor) -> bool:
    values = literal(tensor)
    return values is not None and values.size == 1 and 1e-3 <= values.item() <= 1e3


def _far_below(offset: np.ndarray, axis: int) -> np.ndarray:
    offset = offset.astype(np.promote_types(offset.dtype, np.float32))
    highest = offset.max(axis, keepdims=True)
    # The relative margin covers rounding, when the highest entry is itself masked and has swallowed its score.
    return np.asarray(offset - highest < -BLOCKING_GAP - 0.01 * np.abs(highest))
