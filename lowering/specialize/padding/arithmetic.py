"""Evaluates shape arithmetic on sizes that vary."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....graph import Node, Tensor, dtypes
from .padder import Padder
from .sizes import Guards, Size, product

MAX_SIZES = 64

_EXACT_TYPES = {"int32", "int64", "float32", "float64"}
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose"} | {
    "Unsqueeze"
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Abs": lambda g, a: g.maximum(a, a * -1),
    "Add": lambda g, a, b: a + b,
    "Div": Guards.quotient,
    "Max": lambda g, *sizes: functools.reduce(g.maximum, sizes),
    "Min": lambda g, *sizes: functools.reduce(g.minimum, sizes),
    "Mod": lambda g, a, b: a - g.quotient(a, b) * b,
    "Mul": lambda g, a, b: a * b,
    "Neg": lambda g, a: a * -1,
    "Sub": lambda g, a, b: a - b,
    "Where": lambda g, condition, a, b: a if condition.hint else b,
}
_COMPARISONS: dict[str, Callable[..., bool]] = {
    "Equal": Guards.equal,
    "Greater": lambda g, a, b: not g.at_most(a, b),
    "GreaterOrEqual": lambda g, a, b: g.at_most(b, a),
    "Less": lambda g, a, b: not g.at_most(b, a),
    "LessOrEqual": Guards.at_most,
}


@dataclass(frozen=True)
class Sizes:
    """A small tensor of whole numbers, as an array of `Size`s."""

    items: np.ndarray
    dtype: np.dtype

    @staticmethod
    def of(value: np.ndarray | None) -> "Sizes | None":
        if value is None or value.size > MAX_SIZES or value.dtype.kind not in "ibf":
            return None
        if value.dtype.kind == "f" and not (np.isfinite(value) & (value == np.round(value))).all():
            return None
        return Sizes(_each(Size.of, value), value.dtype)

    @property
    def varies(self) -> bool:
        return any(size.terms for size in self.items.flat)

    def tensor(self, p: Padder) -> Tensor:
        """The values at run time."""
        if not self.varies:
            return p.constant(_each(lambda size: size.hint, self.items), self.dtype)
        if not self.items.ndim:
            return p.cast(p.scalar(self.items.item()), self.dtype)
        flat = p.Concat(*(p.Reshape(p.scalar(size), [1]) for size in self.items.flat), axis=0)
        return p.cast(p.Reshape(flat, list(self.items.shape)), self.dtype)


def evaluate(p: Padder, node: Node, operands: Sequence[Sizes | None]) -> list[Sizes] | None:
    """The node's outputs, or None if it is not arithmetic on sizes. An operand is None only if it is omitted."""
    given = [x for x in operands if x is not None]
    arrays, dtype = [x.items for x in given], given[-1].dtype
    if node.kind in _MOVES:
        return _move(p, node, operands)
    if node.kind in ("Cast", "CastLike"):
        dtype = dtypes.from_onnx(node.attrs["to"]) if node.kind == "Cast" else dtype
        return [Sizes(arrays[0], dtype)] if dtype.name in _EXACT_TYPES else None
    if node.kind in _COMPARISONS:
        answers = _each(lambda *sizes: Size.of(_COMPARISONS[node.kind](p.guards, *sizes)), *arrays)
        return [Sizes(answers, np.dtype(bool))]
    if dtype.kind != "i":
        return None
    if node.kind in _ON_INTEGERS:
        return [Sizes(_each(functools.partial(_ON_INTEGERS[node.kind], p.guards), *arrays), dtype)]
    if node.kind == "ReduceProd" and len(arrays) == 1 and not node.attrs.get("noop_with_empty_axes"):
        shape = [1] * arrays[0].ndim * node.attrs.get("keepdims", 1)
        return [Sizes(np.full(shape, product(arrays[0].flat), object), dtype)]
    return None


def _move(p: Padder, node: Node, operands: Sequence[Any]) -> list[Sizes] | None:
    """Runs the op on the sizes' serial numbers, to see where each goes."""
    count = len(operands) if node.kind == "Concat" else 1
    if any(x is not None and x.varies for x in operands[count:]):
        return None
    table: list[Size] = []
    numbered = []
    for x in operands[:count]:
        numbered.append(np.arange(len(table), len(table) + x.items.size).reshape(x.items.shape))
        table += x.items.flat
    results = [p.values[tensor] for tensor in p.again(node, *numbered, *(x and x.tensor(p) for x in operands[count:]))]
    if any(result.size > MAX_SIZES for result in results):
        return None
    return [Sizes(_each(table.__getitem__, result), operands[0].dtype) for result in results]


def _each(function: Callable[..., Any], *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
