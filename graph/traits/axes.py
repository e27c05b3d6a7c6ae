"""Which axes of its result each axis of an op's inputs runs along, in the manner of an einsum's equation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..ir import Node

Labels = tuple[int | None, ...]
# The values of the node's input at a position: none if it is omitted, and None if they are not known.
Integers = Callable[[int], list[int] | None]


@dataclass(frozen=True)
class AxisMap:
    """A label for each axis of each input. An axis of size one may be broadcast along its label.

    A label below `rank` is that axis of the first output, and the op treats each index along it by itself. A higher one
    is summed over, in a product. None, like every axis of an input that is not listed, is read as a whole.
    """

    rank: int
    inputs: Sequence[Labels]

    def members(self, label: int) -> list[tuple[int, int]]:
        """The axes that have the label, each as an input's position and an axis of it."""
        return [(k, axis) for k, labels in enumerate(self.inputs) for axis, own in enumerate(labels) if own == label]

    @property
    def summed(self) -> list[int]:
        return sorted({label for labels in self.inputs for label in labels if label is not None and label >= self.rank})


Rule = Callable[[Node, Sequence[int], Integers], AxisMap | None]


def _trailing(count: int, rank: int) -> Labels:
    return tuple(range(rank - count, rank))


def _but(mixed: Sequence[int], rank: int) -> Labels:
    return tuple(None if axis in mixed or axis - rank in mixed else axis for axis in range(rank))


def broadcast(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    return AxisMap(max(ranks), [_trailing(rank, max(ranks)) for rank in ranks])


def by_example(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap | None:
    return None if node.attrs.get("training_mode") else AxisMap(ranks[0], [_but(range(1, ranks[0]), ranks[0])])


def along_axis(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    return AxisMap(ranks[0], [_but([node.attrs.get("axis", -1)], ranks[0])] * len(ranks))


def from_axis_on(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    labels = _but(range(node.attrs.get("axis", -1) % ranks[0], ranks[0]), ranks[0])
    return AxisMap(ranks[0], [labels[ranks[0] - rank :] for rank in ranks])


def reduced(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap | None:
    if (axes := integers(1)) is None:
        return None
    labels = _but(axes or (() if node.attrs.get("noop_with_empty_axes") else range(ranks[0])), ranks[0])
    kept = [axis for axis, label in enumerate(labels) if label is not None or node.attrs.get("keepdims", 1)]
    return AxisMap(len(kept), [tuple(None if label is None else kept.index(label) for label in labels)])


def sliced(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap | None:
    return AxisMap(ranks[0], [_but(axes, ranks[0])]) if (axes := integers(3)) else None


def transposed(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    order = [axis % ranks[0] for axis in node.attrs.get("perm", range(ranks[0])[::-1])]
    return AxisMap(ranks[0], [tuple(map(order.index, range(ranks[0])))])


def matmul(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    right = 3 if node.kind == "QLinearMatMul" else 1
    rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[right] > 1)
    product = _of_equation(f"...{rows}k,...k{columns}->...{rows}{columns}", [ranks[0], ranks[right]])
    return AxisMap(product.rank, [product.inputs[0], *((None,) * rank for rank in ranks[1:right]), product.inputs[1]])


def gemm(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    left, right = (2, 0) if node.attrs.get("transA") else (0, 2), (1, 2) if node.attrs.get("transB") else (2, 1)
    return AxisMap(2, [left, right, *(_trailing(rank, 2) for rank in ranks[2:])])


def einsum(node: Node, ranks: Sequence[int], integers: Integers) -> AxisMap:
    return _of_equation(node.attrs["equation"].replace(" ", ""), ranks)


def _of_equation(equation: str, ranks: Sequence[int]) -> AxisMap:
    sides, arrow, result = equation.partition("->")
    terms, letters = sides.split(","), [letter for letter in sides if letter.isalpha()]
    result = result if arrow else "..." + "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    # An ellipsis is spelled out in characters that no equation has, counted from the right as broadcasting does.
    counts = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    result, *terms = (
        term.replace("...", "".join(chr(256 + k) for k in range(count, 0, -1)))
        for term, count in zip([result, *terms], [max(counts), *counts])
    )
    order = list(dict.fromkeys(result + "".join(terms)))
    return AxisMap(len(result), [tuple(map(order.index, term)) for term in terms])
