"""Finds attention among the small ops that exporters write for it."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ...graph import Model, Node, Tensor, dtypes
from ...graph.attention import MASKED
from ...graph.edit import constant_of
from ...graph.schemas import draws
from ...graph.traits import RESHAPES, is_static, literal, sizes

_MAX_STEPS = 24
# A floor this low changes no score but a masked one.
_FLOOR = -1e30


class Step(NamedTuple):
    """A node that masks the scores or adds to them, and the position of the scores among its inputs.

    `is_total` makes a Where hide its keys with -inf, whatever it fills in.
    """

    node: Node
    side: int
    is_total: bool = False


@dataclass
class Match:
    """The parts of one attention.

    Attributes:
        dims: The batch, heads, queries and keys.
        product: That of the queries and keys.
        scales: The nodes that multiply or divide it by a scalar, each with that scalar.
        steps: What is done to the scores after that, in order.
    """

    dims: tuple[int, ...]
    product: Node
    scales: list[tuple[str, Tensor]] = field(default_factory=list)
    softcap: float | None = None
    steps: list[Step] = field(default_factory=list)
    guard: str | None = None
    dropout: Node | None = None


class Matcher:
    def __init__(self, model: Model, takes_dropout: bool) -> None:
        nodes = model.graph.nodes
        self._reads = Counter([*(tensor for node in nodes for tensor in node.reads()), *model.graph.outputs])
        self._takes_dropout = takes_dropout
        self._examples = example_count(model)

    def match(self, node: Node) -> Match | None:
        """The attention that ends in the product `node`."""
        if node.kind != "MatMul" or not is_static(node):
            return None
        after = self._after_softmax(node.inputs[0])
        if (
            not after
            or len(shape := sizes(after[-1].inputs[0])) < 3
            or after[-1].attrs.get("axis", -1) not in (-1, len(shape) - 1)
        ):
            return None
        # Where the examples and heads share an axis, any way to part them gives the same result.
        batch = self._examples if len(shape) == 3 and shape[0] % self._examples == 0 else shape[0]
        dims = batch, math.prod(shape[:-2]) // batch, *shape[-2:]
        match = self._scores(after[-1].inputs[0], dims) if groups_of(node, dims) else None
        if match is None or groups_of(match.product, dims) != groups_of(node, dims):
            return None
        if (
            sizes(node.inputs[0])[-1] != dims[3]
            or match.product.inputs[0].dtype.itemsize < node.inputs[1].dtype.itemsize
        ):
            return None
        return match if all(_absorb_after(match, each) for each in after[-2::-1]) else None

    def _after_softmax(self, weights: Tensor) -> list[Node]:
        """The Dropouts and Wheres that the weights have been through, last first, and then their Softmax."""
        found: list[Node] = []
        node = self._only_for_us(weights)
        while node is not None and len(found) < _MAX_STEPS:
            found.append(node)
            if node.kind == "Softmax":
                return found
            if node.kind == "Dropout" and self._takes_dropout:
                node = self._only_for_us(node.inputs[0])
            elif node.kind == "Where" and (side := _side_of_zero(node)):
                test = self._only_for_us(node.inputs[0])
                node = self._only_for_us(node.inputs[3 - side], reads=2 if test and _is_guard(node) else 1)
            else:
                break
        return []

    def _scores(self, scores: Tensor, dims: tuple[int, ...], depth: int = 0) -> Match | None:
        """Reads back from the scores, through masks and scales, to the product of queries and keys."""
        node = self._only_for_us(scores)
        if node is None or depth > _MAX_STEPS or math.prod(sizes(node.outputs[0])) != math.prod(dims):
            return None
        if node.kind == "MatMul":
            return Match(dims, node) if sizes(node.outputs[0])[-1] == dims[3] and groups_of(node, dims) else None
        sides = {"Add": (0, 1), "Div": (0,), "Max": (0,), "Mul": (0, 1), "Tanh": (0,), "Where": (1, 2)}
        for side in sides.get(node.kind, ()):
            if (match := self._scores(node.inputs[side], dims, depth + 1)) and _absorb(match, node, side):
                return match
        return None

    def _only_for_us(self, tensor: Tensor, reads: int = 1) -> Node | None:
        """The producer of a tensor that nothing else reads, past nodes that change only its precision or its shape."""
        while self._reads[tensor] == reads and (node := tensor.producer) is not None:
            if not is_static(node) or any(self._reads[other] for other in node.outputs[1:]):
                return None
            if not passes_through(node) and node.kind not in RESHAPES:
                return node
            tensor, reads = node.inputs[0], 1
        return None


def example_count(model: Model) -> int:
    """The size of the batch, as far as the inputs tell."""
    return next((t.dims[0] for t in model.required_inputs if t.dims and isinstance(t.dims[0], int)), 1) or 1


def groups_of(product: Node, dims: tuple[int, ...]) -> int | None:
    """How many matrices for each example the right side of a product has, if each serves a run of heads."""
    left, right = (sizes(tensor)[:-2] for tensor in product.inputs)
    own = next((right[:count] for count in range(len(right), 0, -1) if right[count - 1] != 1), ())
    groups, rest = divmod(math.prod(right), dims[0])
    lines_up = len(left) == len(right) > 0 and left[: len(own)] == own
    return groups if lines_up and groups and not rest and dims[1] % groups == 0 else None


def _absorb(match: Match, node: Node, side: int) -> bool:
    """Adds to `match` what `node` does to the scores, its input at `side`. False if the op has no such form."""
    if node.kind == "Tanh":
        is_first = not match.steps and match.softcap is None
        match.softcap = 1.0
        return is_first
    if node.kind in ("Div", "Mul"):
        factor = node.inputs[1 - side]
        if match.steps or not is_scalar(factor):
            return False
        if match.softcap is None:
            match.scales.append((node.kind, factor))
            return True
        # c * tanh(x) is the cap c on c * x.
        if (value := fixed_factor(node.kind, factor)) is None:
            return False
        match.scales.append((node.kind, factor))
        match.softcap *= value
        return True
    if node.kind != "Add":
        lowest = _scalar_value(node.inputs[3 - side if node.kind == "Where" else -1])
        if lowest is None or not lowest <= (MASKED if node.kind == "Where" else _FLOOR):
            return False
    match.steps.append(Step(node, side))
    return sizes(node.outputs[0])[-2:] == match.dims[2:] and len(node.inputs) == (3 if node.kind == "Where" else 2)


def _absorb_after(match: Match, node: Node) -> bool:
    """The same for a node that follows the softmax."""
    if node.kind == "Dropout":
        is_first, match.dropout = match.dropout is None, node
        return is_first
    if _is_guard(node):
        match.guard = "nan"
        return True
    # Zeros for the keys that a Where has hidden already change only a query that sees no key.
    for position, (earlier, side, _) in enumerate(match.steps):
        if earlier.kind == "Where" and earlier.inputs[0] is node.inputs[0] and side != _side_of_zero(node):
            is_in_place = sizes(earlier.outputs[0]) == sizes(node.outputs[0]) or len(sizes(node.inputs[0])) <= 2
            if _scalar_value(earlier.inputs[3 - side]) == -math.inf:
                return is_in_place
            match.steps[position], match.guard = Step(earlier, side, is_total=True), match.guard or "empty"
            return is_in_place and all(later.node.kind == "Where" for later in match.steps[position:])
    return False


def _is_guard(where: Node) -> bool:
    test = where.inputs[0].producer
    return test is not None and test.kind == "IsNaN" and test.inputs[0] is where.inputs[2]


def _side_of_zero(where: Node) -> int | None:
    return next((side for side in (1, 2) if _scalar_value(where.inputs[side]) == 0), None)


def passes_through(node: Node) -> bool:
    """Whether it changes no more than the precision of its first input."""
    if node.kind in ("Cast", "CastLike"):
        types = (node.inputs[0].dtype, node.outputs[0].dtype)
        return all(dtypes.is_float(dtype) and dtype.itemsize > 1 for dtype in types)
    return node.kind == "Identity" or (node.kind == "Dropout" and not draws(node))


def is_scalar(tensor: Tensor) -> bool:
    return tensor.dims is not None and all(size == 1 for size in tensor.dims)


def _uncast(tensor: Tensor) -> Tensor:
    while tensor.producer is not None and passes_through(tensor.producer):
        tensor = tensor.producer.inputs[0]
    return tensor


def fixed_factor(kind: str, scalar: Tensor) -> float | None:
    """What a Mul or Div by a scalar multiplies by, if that is positive and no weight, which could be swapped."""
    values = literal(_uncast(scalar))
    return float(values.item()) ** (1 if kind == "Mul" else -1) if values is not None and values.item() > 0 else None


def _scalar_value(tensor: Tensor) -> float | None:
    """The value of a constant of one element, which may have been cast."""
    constant = constant_of(_uncast(tensor))
    if constant is None or constant.weight.size != 1 or not constant.weight.has_values:
        return None
    return float(constant.values.item())
