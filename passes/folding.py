"""Evaluates shape arithmetic whose result is the same for every input."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..graph import Builder, Model, Node, Tensor, dtypes
from ..graph.parameters.selection import shape_constants

MAX_FOLDED_SIZE = 1024


class _Unknown:
    """A size that differs from run to run. It may be moved around inside a shape, but not computed with."""


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray | None:
    return x[starts[0] : ends[0]] if x.ndim == 1 and len(starts) == 1 and (steps is None or steps[0] == 1) else None


def _reshape(x: np.ndarray, shape: np.ndarray, allowzero: int = 0) -> np.ndarray | None:
    return None if 0 in shape else x.reshape(shape)


def _filled(shape: np.ndarray, value: Any = None) -> np.ndarray | None:
    is_small = value is not None and math.prod(shape.tolist()) <= MAX_FOLDED_SIZE
    return np.full(shape, value.values.reshape(())) if is_small else None


# ONNX's reference evaluator is no help here: it takes a second to import and cannot carry an unknown size.
_MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.flat)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.flat)),
}
_COMPUTES: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": lambda x, to, **_: x.astype(dtypes.from_onnx(to)) if dtypes.from_onnx(to).kind in "ib" else None,
    "ConstantOfShape": _filled,
    "Div": lambda a, b: (a - np.fmod(a, b)) // b if b.all() else None,
    "Equal": np.equal,
    "Identity": lambda x: x,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "ReduceProd": lambda x, keepdims=1, **rest: None if rest else x.prod(keepdims=bool(keepdims), dtype=x.dtype),
    "Sub": np.subtract,
    "Where": np.where,
}


class ShapeFolder:
    """Tracks small integer tensors through a sweep over a model with inferred types."""

    def __init__(self, model: Model) -> None:
        self._values: dict[Tensor, np.ndarray] = {tensor: tensor.values for tensor in shape_constants(model)}

    def fold(self, b: Builder, node: Node) -> Tensor | None:
        try:
            value = self._evaluate(node)
        except (IndexError, TypeError, ValueError):  # the lowering reports it, if this node ever runs
            return None
        if value is None or (value := np.asarray(value)).size > MAX_FOLDED_SIZE or value.dtype.kind not in "ibO":
            return None
        if value.dtype == object and not any(isinstance(size, _Unknown) for size in value.flat):
            value = value.astype(np.int64)
        if value.dtype == object or node.kind == "Constant":
            self._values[node.outputs[0]] = value
            return None
        folded = b.constant(value)
        self._values[folded] = value
        return folded

    def _evaluate(self, node: Node) -> Any:
        if node.kind == "Constant":
            value = node.attrs["value"]
            return value.values if value.dtype.kind in "ib" and value.weight.size <= MAX_FOLDED_SIZE else None
        if node.kind in ("Shape", "Size") and (dims := node.inputs[0].dims) is not None:
            sizes: list[Any] = [size if isinstance(size, int) else _Unknown() for size in dims]
            if node.kind == "Size":
                return np.int64(math.prod(sizes))
            return np.array(sizes[node.attrs.get("start") : node.attrs.get("end")], object)
        if not all(tensor is None or tensor in self._values for tensor in node.operands):
            return None
        operands = [None if tensor is None else self._values[tensor] for tensor in node.operands]
        if node.kind in _MOVES:
            moved = _MOVES[node.kind](*operands, **node.attrs)
            return np.array(moved, object) if isinstance(moved, _Unknown) else moved
        if node.kind in _COMPUTES and all(value is not None and value.dtype != object for value in operands):
            is_safe = node.kind not in ("Max", "Min") or len(operands) == 2  # a ufunc's third argument is its output
            return _COMPUTES[node.kind](*operands, **node.attrs) if is_safe else None
        return None
