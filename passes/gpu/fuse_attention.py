"""Finds attention among the small ops that exporters write for it."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ...graph import Builder, Model, Node, Tensor, dtypes, infer_types, normalize, prune, rewrite
from ...graph.attention import MASKED, attention, swap_last_axes
from ...graph.edit import constant_of
from ...graph.inference import same_dims
from ...graph.schemas import draws
from ..pipeline.base import Pass


@dataclass
class FuseAttention(Pass):
    """Replaces `softmax(q @ k.T) @ v`, with its scales, masks and NaN guard, by one kernel.

    It needs to prove that `q`, `k` and `v` have equal leading axes, as it can when shapes are static. It leaves an
    attention alone if its weights are read elsewhere, or go through a dropout that is on.
    """

    not_after = {"gradient": "the backward nodes read the attention's weights"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        normalize(model)
        prune(model)
        softmaxes = [node for node in model.graph.nodes if node.kind == "Softmax"]
        if not softmaxes:
            return
        if any(node.inputs[0].dims is None for node in softmaxes):
            infer_types(model)
        matcher = _Matcher(model)
        matches = {node: match for node in model.graph.nodes if (match := matcher.match(node))}
        rewrite(model, lambda b, node: matches[node].build(b, node.inputs[1]) if node in matches else None)
        prune(model)


@dataclass
class _Match:
    """The parts of one attention.

    Attributes:
        scales: Scalars, each with the op that applies it: Mul or Div.
        biases: Additive masks, each with whether it is added after the boolean mask.
        k_is_swapped: Whether `k` is [..., size, length].
    """

    q: Tensor
    k: Tensor
    k_is_swapped: bool = True
    scales: list[tuple[str, Tensor]] = field(default_factory=list)
    biases: list[tuple[Tensor, bool]] = field(default_factory=list)
    condition: Tensor | None = None
    condition_hides: bool = False
    fill: Tensor | None = None
    guarded: bool = False

    def build(self, b: Builder, v: Tensor) -> Tensor:
        q, k = self.q, self.k
        if self.k_is_swapped:
            assert k.dims is not None
            dims, k = k.dims, swap_last_axes(b, k, k.rank)
            k.dims = (*dims[:-2], dims[-1], dims[-2])
        keep = self.condition and (b.Not(self.condition) if self.condition_hides else self.condition)
        operands = [q, k, v, self._scale(b), self._bias(b, keep), keep, self.fill]
        while operands[-1] is None:
            operands.pop()
        return b.kernel("FusedAttention", attention, operands, guarded=int(self.guarded))[0]

    def _scale(self, b: Builder) -> Tensor | None:
        dtype = np.result_type(np.float32, self.q.dtype)
        scale = b.constant(1, dtype) if self.scales else None
        for op, factor in self.scales:
            (scale,) = b.node(op, [scale, b.cast(b.Reshape(factor, np.zeros(0, np.int64)), dtype)])
            scale.dims = ()
        return scale

    def _bias(self, b: Builder, keep: Tensor | None) -> Tensor | None:
        total = None
        for bias, is_after_mask in self.biases:
            term = bias if is_after_mask else b.Where(keep, bias, b.like(0, bias))
            total = term if total is None else b.Add(total, b.CastLike(term, total))
        return total


class _Matcher:
    def __init__(self, model: Model) -> None:
        nodes = model.graph.nodes
        self._reads = Counter([*(tensor for node in nodes for tensor in node.reads()), *model.graph.outputs])

    def match(self, node: Node) -> _Match | None:
        """The attention that ends in the product `node`."""
        if node.kind != "MatMul":
            return None
        softmax, guarded = self._softmax_behind(node.inputs[0])
        if softmax is None or not softmax.inputs[0].rank:
            return None
        rank, v = softmax.inputs[0].rank, node.inputs[1]
        match = self._scores(softmax.inputs[0]) if softmax.attrs.get("axis", -1) % rank == rank - 1 else None
        if match is None:
            return None
        match.guarded = guarded
        match.q, match.k = self._unscaled(match.q, match), self._unscaled(match.k, match)
        if not _line_up(match.q, match.k, v, softmax.inputs[0]):
            return None
        if (source := _unswapped(match.k)) is not None:
            match.k, match.k_is_swapped = self._unscaled(source, match), False
        return match

    def _softmax_behind(self, weights: Tensor) -> tuple[Node | None, bool]:
        """The Softmax that makes `weights`, and whether NaNs are replaced with zero on the way."""
        node = self._only_for_us(weights)
        guarded = node is not None and node.kind == "Where"
        if node is not None and guarded:
            condition, zero, raw = node.inputs
            test = self._only_for_us(condition)
            if test is None or test.kind != "IsNaN" or test.inputs[0] is not raw or _scalar_value(zero) != 0:
                return None, False
            node = self._only_for_us(raw, reads=2)
        return (node if node is not None and node.kind == "Softmax" else None), guarded

    def _scores(self, scores: Tensor, depth: int = 0) -> _Match | None:
        """Reads back from the scores, through masks and scales, to the product of queries and keys."""
        node = self._only_for_us(scores)
        if node is None or depth > 6:
            return None
        if node.kind == "MatMul":
            return _Match(*node.inputs)
        sides = {"Add": (0, 1), "Mul": (0, 1), "Div": (0,), "Where": (1, 2)}.get(node.kind, ())
        for side in sides:
            if (match := self._scores(node.inputs[side], depth + 1)) and _absorb(match, node, side):
                return match
        return None

    def _unscaled(self, tensor: Tensor, match: _Match) -> Tensor:
        node = tensor.producer
        if node is not None and node.kind in ("Mul", "Div") and self._reads[tensor] == 1:
            for side in (0, 1) if node.kind == "Mul" else (0,):
                if _is_scalar(node.inputs[1 - side]) and node.inputs[side].rank == tensor.rank:
                    match.scales.append((node.kind, node.inputs[1 - side]))
                    return node.inputs[side]
        return tensor

    def _only_for_us(self, tensor: Tensor, reads: int = 1) -> Node | None:
        """The producer of a tensor that nothing else reads, past any nodes that change no more than its precision."""
        while self._reads[tensor] == reads and (node := tensor.producer) is not None:
            if not _passes_through(node) or any(self._reads[other] for other in node.outputs[1:]):
                return node
            tensor, reads = node.inputs[0], 1
        return None


def _line_up(q: Tensor, swapped_k: Tensor, v: Tensor, scores: Tensor) -> bool:
    """Whether the three have one dtype, and neither they nor the scores are broadcast."""
    queries, keys, values, table = (tensor.dims or () for tensor in (q, swapped_k, v, scores))
    return (
        q.dtype == swapped_k.dtype == v.dtype
        and all(len(dims) >= 2 and same_dims(dims[:-2], table[:-2]) for dims in (queries, keys, values))
        and same_dims(table[-2:], (queries[-2], keys[-1]))
    )


def _absorb(match: _Match, node: Node, side: int) -> bool:
    """Adds to `match` what `node` does to the scores, its input at `side`. False if the kernel has no such form."""
    if node.kind == "Where":
        fill = node.inputs[3 - side]
        value = _scalar_value(fill)
        if match.condition is not None or value is None or not value <= MASKED:
            return False
        match.condition, match.condition_hides, match.fill = node.inputs[0], side == 2, fill
        match.biases = [(bias, False) for bias, _ in match.biases]
    elif node.kind == "Add":
        match.biases.append((node.inputs[1 - side], True))
    elif _is_scalar(node.inputs[1 - side]) and not match.biases and match.condition is None:
        match.scales.append((node.kind, node.inputs[1 - side]))
    else:
        return False
    return True


def _passes_through(node: Node) -> bool:
    if node.kind in ("Cast", "CastLike"):
        types = (node.inputs[0].dtype, node.outputs[0].dtype)
        return all(dtypes.is_float(dtype) and dtype.itemsize > 1 for dtype in types)
    return node.kind == "Identity" or (node.kind == "Dropout" and not draws(node))


def _unswapped(tensor: Tensor) -> Tensor | None:
    """The tensor whose last two axes were swapped to make this one, perhaps with the leading ones flattened."""
    dims, node = tensor.dims, tensor.producer
    is_flattened = node is not None and node.kind == "Reshape"
    swap = node.inputs[0].producer if node is not None and is_flattened else node
    if dims is None or swap is None or swap.kind != "Transpose" or not (rank := swap.inputs[0].rank):
        return None
    if swap.attrs.get("perm") != [*range(rank - 2), rank - 1, rank - 2]:
        return None
    source, expected = swap.inputs[0], (*dims[:-2], dims[-1], dims[-2])
    if is_flattened and source.producer is not None and source.producer.kind == "Reshape":
        source = source.producer.inputs[0]
    return source if same_dims(source.dims, expected) and same_dims(swap.inputs[0].dims[-2:], expected[-2:]) else None


def _is_scalar(tensor: Tensor) -> bool:
    return tensor.dims is not None and all(size == 1 for size in tensor.dims)


def _scalar_value(tensor: Tensor) -> float | None:
    """The value of a constant of one element, which may have been cast."""
    while tensor.producer is not None and _passes_through(tensor.producer):
        tensor = tensor.producer.inputs[0]
    constant = constant_of(tensor)
    if constant is None or constant.weight.size != 1 or not constant.weight.has_values:
        return None
    return float(constant.values.item())
