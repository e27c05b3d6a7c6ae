"""Parts what is added to an attention's scores into a learned bias, and a mask that follows from the inputs alone."""

import math
from collections.abc import Sequence

import numpy as np

from ...graph import Builder, Model, Tensor
from ...graph.attention import MASKED
from ...graph.traits import RESHAPES, is_static, literal, sizes, typed
from ...graph.weightless import weightless_tensors
from .matching import Step, passes_through
from .operands import reshaped

_MAX_DEPTH = 16

# A bias and a mask. None stands for zero.
Parts = tuple[Tensor | None, Tensor | None]


class Terms:
    """Layers that share a term share its parts too."""

    def __init__(self, model: Model) -> None:
        self._weightless = weightless_tensors(model)
        self._parts: dict[Tensor, Parts] = {}
        self._built: dict[tuple[object, ...], Tensor] = {}

    def of_steps(
        self, b: Builder, steps: Sequence[Step], dims: tuple[int, ...]
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The op's `bias`, `mask` and `keep`."""
        bias = mask = keep = None
        for node, side, is_total in steps:
            leading = sizes(node.outputs[0])[:-2]
            if node.kind == "Add":
                term = node.inputs[1 - side]
                # What is added to a filled score belongs with the filling.
                parts = self.split(b, term) if keep is None else (None, term)
                own, known = (each and self._conformed(b, each, leading, dims) for each in parts)
                bias, mask = self._sum(b, bias, own), self._sum(b, mask, known)
            elif node.kind == "Max":
                total = self._sum(b, mask, self._choice(b, keep, bias, None) if keep else bias)
                bias, mask = None, total and self._apply(b, "Max", total, reshaped(b, node.inputs[1], ()))
            else:
                shown = self._conformed(b, node.inputs[0], leading, dims)
                shown = shown if side == 1 else self._apply(b, "Not", shown)
                filling = node.inputs[3 - side]
                mask = self._choice(b, shown, mask, b.like(-np.inf, filling) if is_total else reshaped(b, filling, ()))
                keep = shown if keep is None else self._apply(b, "And", keep, shown)
        return bias, mask, keep

    def split(self, b: Builder, term: Tensor, depth: int = 0) -> Parts:
        if term not in self._parts:
            bias, mask = self._split(b, term, depth)
            self._parts[term] = (bias, mask) if bias and mask else (bias and term, mask and term)
        return self._parts[term]

    def _split(self, b: Builder, term: Tensor, depth: int) -> Parts:
        node, values = term.producer, literal(term)
        if values is not None and not values.any():
            return None, None
        if values is not None and values.size > 1 and values.min() > MASKED:
            return term, None  # such as ALiBi's slopes, which hide nothing
        if (
            node is None
            or not is_static(node)
            or depth > _MAX_DEPTH
            or (term in self._weightless and node.kind != "Add")
        ):
            return (None, term) if term in self._weightless else (term, None)
        if node.kind == "Add":
            first, second = (self.split(b, each, depth + 1) for each in node.inputs)
            return self._sum(b, first[0], second[0]), self._sum(b, first[1], second[1])
        if node.kind == "Where" and node.inputs[0] in self._weightless:
            first, second = (self.split(b, each, depth + 1) for each in node.inputs[1:])
            return self._choice(b, node.inputs[0], first[0], second[0]), self._choice(
                b, node.inputs[0], first[1], second[1]
            )
        if node.kind == "Expand" or passes_through(node) or (node.kind in ("Pad", "Slice") and _changes_nothing(term)):
            return self.split(b, node.inputs[0], depth + 1)
        if node.kind in RESHAPES and (old := sizes(node.inputs[0]))[-2:] == sizes(term)[-2:] and len(old) > 1:
            bias, mask = self.split(b, node.inputs[0], depth + 1)
            if bias and mask:
                return self._conformed(b, bias, old[:-2], sizes(term)), self._conformed(b, mask, old[:-2], sizes(term))
        return term, None

    def _conformed(self, b: Builder, x: Tensor, leading: tuple[int, ...], dims: tuple[int, ...]) -> Tensor:
        """`x`, which broadcasts to a stack of matrices with the axes `leading`, for the same stack shaped as `dims`."""
        if leading == dims[:-2] or len(sizes(x)) <= 2:
            return x
        if (key := (x, leading, dims[:-2])) not in self._built:
            own = sizes(x)[-2:]
            if math.prod(sizes(x)[:-2]) == 1:
                self._built[key] = reshaped(b, x, own)
            else:
                self._built[key] = reshaped(
                    b, typed(b.Expand(x, [*leading, *own]), (*leading, *own)), (*dims[:-2], *own)
                )
        return self._built[key]

    def _sum(self, b: Builder, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        return self._apply(b, "Add", first, second) if first and second else first or second

    def _choice(self, b: Builder, condition: Tensor, first: Tensor | None, second: Tensor | None) -> Tensor | None:
        if (either := first or second) is None:
            return None
        return self._apply(b, "Where", condition, *(each or b.like(0, either) for each in (first, second)))

    def _apply(self, b: Builder, kind: str, *operands: Tensor) -> Tensor:
        """An elementwise op, in the widest of its operands' types."""
        key = (kind, *(t if (values := literal(t)) is None or values.size > 1 else repr(values) for t in operands))
        if key not in self._built:
            types = {tensor.dtype for tensor in operands if tensor.dtype != bool}
            dtype = np.float32 if len(types) > 1 and np.dtype(np.float64) not in types else max(types, default=bool)
            cast = [t if t.dtype == bool else typed(b.cast(t, dtype), sizes(t)) for t in operands]
            self._built[key] = typed(b.node(kind, cast)[0], np.broadcast_shapes(*map(sizes, operands)))
        return self._built[key]


def _changes_nothing(result: Tensor) -> bool:
    node = result.producer
    assert node is not None
    settings = [literal(tensor) for tensor in node.inputs[1:] if tensor.name]
    if node.kind == "Pad":
        return settings[0] is not None and not settings[0].any()
    return sizes(node.inputs[0]) == sizes(result) and (len(node.inputs) < 5 or bool(np.all(settings[-1] == 1)))
