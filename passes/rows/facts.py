"""What can be known before a batch runs: the tensors that follow from its inputs alone, and exact zeros."""

import numpy as np

from ...graph import Model, Node, Tensor
from ...graph.traits import ELEMENTWISE, REDUCTIONS, RESHAPES, is_static, literal, sizes
from . import masks
from .formulas import Formulas, Value

# A softmax weight is exactly zero where a mask lies this far below the row's highest entry, provided that the scores
# themselves are under a tenth of it. The -10,000 of older exports proves nothing: scores can reach that.
BLOCKING_GAP = 5e8

_CHEAP = (ELEMENTWISE - {"Dropout"}) | RESHAPES | REDUCTIONS
_CHEAP |= {"ArgMax", "ArgMin", "Concat", "Constant", "ConstantOfShape", "CumSum", "Expand", "Gather", "GatherElements"}
_CHEAP |= {"GatherND", "Mod", "Pad", "Range", "ScatterND", "Slice", "Split", "Tile", "Transpose", "Trilu"}
# Ops whose results are scores. Any other unknown term might hide a second mask.
_SCORES = {"Einsum", "Gemm", "MatMul", "Tanh"}


class Facts:
    """One forward sweep over a static graph.

    Attributes:
        known: The tensors that need no weight and no heavy op.
        ignored: For an input of a node, the elements of the node's output where a softmax's mask drowns that input.
    """

    def __init__(self, model: Model, formulas: Formulas) -> None:
        self._do = formulas
        self._outputs = set(model.graph.outputs)
        self.known: set[Tensor] = set(model.required_inputs)
        self.ignored: dict[tuple[Node, Tensor], Value] = {}
        self._zeros: dict[Tensor, Value] = {}
        for node in model.graph.nodes:
            if not is_static(node):
                continue
            if node.kind in _CHEAP and self.known.issuperset(node.reads()):
                self.known.update(node.outputs)
            elif (zeros := self._zeros_of_output(node)) is not None:
                self._zeros[node.outputs[0]] = zeros

    def exact(self, tensor: Tensor) -> Value:
        """The value of a known tensor."""
        values = literal(tensor)
        return self._do.ask(tensor) if values is None else values

    def value(self, tensor: Tensor) -> Value:
        """The value of a known tensor, in the compact form of a mask."""
        producer = tensor.producer
        if producer is not None and producer.kind == "Expand":
            return self._do(masks.with_rank, self.value(producer.inputs[0]), len(sizes(tensor)))
        return self._do(masks.compact, self.exact(tensor))

    def zeros(self, tensor: Tensor) -> Value | None:
        """The elements that are zero whatever the weights are, or None if none can be."""
        if tensor not in self.known:
            return self._zeros.get(tensor)
        zeros = self._do(_is_zero, self.value(tensor))
        return None if isinstance(zeros, np.ndarray) and not zeros.any() else zeros

    def _zeros_of_output(self, node: Node) -> Value | None:
        if node.kind == "Softmax":
            return self._blocked(node)
        if not any(tensor in self._zeros for tensor in node.inputs):
            return None
        x, y = node.inputs[0], node.outputs[0]
        if node.kind == "Where":
            first, second = map(self.zeros, node.inputs[1:])
            zeros = None if first is None or second is None else self._do(masks.both, first, second)
        elif node.kind == "Mul":
            zeros = self._zeros.get(x, self._zeros.get(node.inputs[1]))
        elif x not in self._zeros:
            return None
        elif node.kind in RESHAPES:
            zeros = self._do(masks.reshaped, self._zeros[x], sizes(x), sizes(y))
        elif node.kind == "Transpose":
            zeros = self._do(masks.transposed, self._zeros[x], permutation(node))
        else:
            zeros = self._zeros[x] if node.kind in ("Cast", "Dropout", "Identity") else None
        return None if zeros is None else self._do(masks.with_rank, zeros, len(sizes(y)))

    def _blocked(self, softmax: Node) -> Value | None:
        x = softmax.inputs[0]
        edges: list[tuple[Node, Tensor]] = []
        offset = self._offset(softmax, x, edges)
        if offset is None or edges == [(softmax, x)]:
            return None
        blocked = self._do(_far_below, self._do(masks.with_rank, offset, len(sizes(x))), softmax.attrs.get("axis", -1))
        for node, scores in edges:
            self.ignored[node, scores] = self._do(masks.reshaped, blocked, sizes(x), sizes(node.outputs[0]))
        return blocked

    def _offset(self, reader: Node, tensor: Tensor, edges: list[tuple[Node, Tensor]], depth: int = 0) -> Value | None:
        """The known term that `tensor` adds to some scores. Where those enter is added to `edges`."""
        if tensor in self.known:
            return self.value(tensor)
        if self._is_scores(tensor):
            edges.append((reader, tensor))
            return np.zeros((), tensor.dtype)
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
        terms = [self._offset(node, operand, edges, depth + 1) for operand in operands]
        if any(term is None for term in terms):
            return None
        if node.kind in RESHAPES:
            return self._do(masks.reshaped, terms[0], sizes(operands[0]), sizes(tensor))
        return self._do(_combined, node.kind, tensor.dtype, *terms)

    def _is_scores(self, tensor: Tensor) -> bool:
        node = tensor.producer
        while node is not None:
            if node.kind in ("Cast", "Transpose", *RESHAPES) or (
                node.kind in ("Div", "Mul") and _is_mild_scale(node.inputs[1])
            ):
                node = node.inputs[0].producer
            else:
                return node.kind in _SCORES
        return False


def permutation(transpose: Node) -> tuple[int, ...]:
    return tuple(transpose.attrs.get("perm") or reversed(range(len(sizes(transpose.inputs[0])))))


def _is_mild_scale(tensor: Tensor) -> bool:
    values = literal(tensor)
    return values is not None and values.size == 1 and 1e-3 <= values.item() <= 1e3


def _is_zero(values: np.ndarray) -> np.ndarray:
    return np.asarray(values == 0)


def _combined(kind: str, dtype: np.dtype, *terms: np.ndarray) -> np.ndarray:
    functions = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Where": np.where, "Cast": lambda x: x}
    result = np.max(np.broadcast_arrays(*terms), 0) if kind == "Max" else functions[kind](*terms)  # type: ignore[operator]
    return np.asarray(result, dtype)


def _far_below(offset: np.ndarray, axis: int) -> np.ndarray:
    offset = offset.astype(np.promote_types(offset.dtype, np.float32))
    highest = offset.max(axis, keepdims=True)
    # The relative margin covers rounding, when the highest entry is itself masked and has swallowed its score.
    return np.asarray(offset - highest < -BLOCKING_GAP - 0.01 * np.abs(highest))
