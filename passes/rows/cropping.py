"""Cuts the dead tail off the queries and keys of an attention, whose rows cannot be packed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Model, Node, Tensor, prune, rewrite
from ...graph.traits import ELEMENTWISE, RESHAPES, is_projection, is_static, sizes
from . import masks
from .formulas import Value
from .liveness import Liveness

# For the nodes of some attentions, by their first outputs: how many queries and keys to keep.
Crops = tuple[tuple[tuple[str, ...], tuple[int, ...]], ...]


@dataclass(frozen=True)
class Attention:
    """The nodes from a product of queries and keys to one with values, all but the last of shape [..., queries, keys].

    Attributes:
        readers: The projections that alone read the result. If they are packed, nothing sees the cropped queries.
        lengths: A formula for how many queries and keys are needed.
    """

    nodes: tuple[str, ...]
    shape: tuple[int, ...]
    readers: frozenset[str]
    lengths: Value


def find_attentions(model: Model, liveness: Liveness) -> Iterator[Attention]:
    outputs, facts = set(model.graph.outputs), liveness.facts
    for softmax in model.graph.nodes:
        if softmax.kind != "Softmax" or not is_static(softmax) or (rank := len(sizes(softmax.inputs[0]))) < 3:
            continue
        shape = sizes(softmax.inputs[0])[-2:]
        before, after = _before(softmax, shape, outputs), _after(softmax, shape, outputs, facts.known)
        if softmax.attrs.get("axis", -1) % rank != rank - 1 or not after:
            continue
        result, do = after[-1].outputs[0], liveness.do
        blocked, zeros = facts.zeros(softmax.outputs[0]), facts.zeros(after[-1].inputs[0])
        unused = (masks.full(2, False) if each is None else each for each in (blocked, zeros))
        if readers := _projections_reading(result, outputs):
            names = tuple(node.outputs[0].name for node in (*before, softmax, *after))
            yield Attention(names, shape, readers, do(_lengths, shape, liveness.of(result), *unused))


def _keeps_the_plane(node: Node, shape: tuple[int, ...]) -> bool:
    if (
        not is_static(node)
        or sizes(node.outputs[0])[-2:] != shape
        or any(tensor.outputs for tensor in node.outputs[1:])
    ):
        return False
    return node.kind in ELEMENTWISE or (node.kind in RESHAPES and sizes(node.inputs[0])[-2:] == shape)


def _is_batched_product(node: Node) -> bool:
    return node.kind == "MatMul" and is_static(node) and min(len(sizes(tensor)) for tensor in node.inputs) > 2


def _before(softmax: Node, shape: tuple[int, ...], outputs: Collection[Tensor]) -> list[Node]:
    found, pending = [], [softmax.inputs[0]]
    while pending:
        tensor = pending.pop()
        if (node := tensor.producer) is None or len(tensor.outputs) > 1 or tensor in outputs:
            continue
        if _keeps_the_plane(node, shape):
            found.append(node)
            pending += node.inputs
        elif _is_batched_product(node) and sizes(tensor)[-2:] == shape:
            found.append(node)
    return found


def _after(softmax: Node, shape: tuple[int, ...], outputs: Collection[Tensor], known: Collection[Tensor]) -> list[Node]:
    """The nodes that read the weights, with the product last. Empty if anything else reads them."""
    inner, products = [softmax], set()
    for node in inner:
        if node.outputs[0] in outputs:
            return []
        for reader in node.outputs[0].outputs:
            if _is_batched_product(reader) and reader.inputs[1] is not node.outputs[0]:
                products.add(reader)
            elif not _keeps_the_plane(reader, shape):
                return []
            elif reader not in inner:
                inner.append(reader)
    # Weights from a second softmax would have lengths of their own.
    own = {node.outputs[0] for node in inner}
    others = (tensor for node in inner[1:] for tensor in node.inputs if tensor not in own)
    is_alone = all(tensor.producer is None or tensor in known for tensor in others)
    return [*inner[1:], *products] if len(products) == 1 and is_alone else []


def _projections_reading(tensor: Tensor, outputs: Collection[Tensor]) -> frozenset[str]:
    while (
        tensor not in outputs
        and len(tensor.outputs) == 1
        and tensor.outputs[0].kind in (*RESHAPES, "Cast", "Transpose")
    ):
        tensor = tensor.outputs[0].outputs[0]
    readers = tensor.outputs
    if tensor in outputs or not all(is_static(n) and is_projection(n) and tensor not in n.inputs[1:] for n in readers):
        return frozenset()
    return frozenset(node.outputs[0].name for node in readers)


def _lengths(shape: tuple[int, int], live: np.ndarray, *unused: np.ndarray) -> np.ndarray:
    queries = _end(live.any(-1), shape[0])
    # Dead queries keep their keys too: a softmax over none would put NaN into the gradient of the values.
    keys = max(_end(~mask.all(-2), shape[1]) for mask in unused)
    return np.array([queries, keys])


def _end(needed: np.ndarray | np.bool, size: int) -> int:
    """The length that covers all that is needed along the last axis."""
    return max(int((needed * np.arange(1, size + 1)).max()), 1)


def crop(model: Model, crops: Crops) -> None:
    lengths = {name: kept for names, kept in crops for name in names}
    last = {names[-1] for names, _ in crops}
    cropped: dict[Tensor, Tensor] = {}

    def cut(b: Builder, tensor: Tensor, *wanted: int | None) -> Tensor:
        if tensor in cropped:
            return cropped[tensor]
        ends = {
            axis: end
            for axis, size, end in zip((-1, -2), sizes(tensor)[::-1], wanted[::-1])
            if end is not None and end < size
        }
        return b.Slice(tensor, [0] * len(ends), list(ends.values()), list(ends)) if ends else tensor

    def shorten(b: Builder, node: Node) -> Tensor | None:
        """Builds the short form beside the node. Only the last is swapped in, which leaves the long ones dead."""
        output = node.outputs[0]
        if output.name not in lengths:
            return None
        queries, keys = lengths[output.name]
        if output.name in last:
            short = b.MatMul(cut(b, node.inputs[0], queries, keys), cut(b, node.inputs[1], keys, None))
            return b.Pad(short, [0, sizes(output)[-2] - queries], None, [-2])
        if node.kind == "MatMul":
            cropped[output] = b.MatMul(cut(b, node.inputs[0], queries, None), cut(b, node.inputs[1], None, keys))
        elif node.kind in RESHAPES:
            cropped[output] = b.Reshape(cut(b, node.inputs[0], queries, keys), [*sizes(output)[:-2], queries, keys])
        else:
            operands = [tensor and cut(b, tensor, queries, keys) for tensor in node.operands]
            cropped[output] = b.node(node.op, operands, **node.attrs)[0]
        return None

    rewrite(model, shorten)
    prune(model)
