"""Takes back what an exporter's constant folding did to a parameter, where the file allows it."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from .. import dtypes
from ..builder import Builder
from ..ir import Constant, Node, Tensor, is_fixed
from ..weights.handles import ArrayWeight
from . import tables
from .folds import INVERTIBLE, Fold, Folds
from .module_paths import DERIVED
from .restoring import Restoration
from .torch_record import FOLDED_FROM, argument, was_rewritten

_INVERSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Exp": np.log,
    "Sigmoid": lambda y: np.log(y / (1 - y)),
    "Softplus": lambda y: y + np.log(-np.expm1(-y)),
    "Tanh": np.arctanh,
}


def unfold(work: Restoration) -> None:
    """Stores each parameter's values once, and computes from them the tensor that was stored."""
    record, folds, b = work.record, Folds(work.model, work.record), work.builder()
    replacements: dict[Tensor, Tensor] = {}
    holders: dict[str, list[Constant]] = defaultdict(list)
    for tensor in filter(work.may_replace, list(work.model.graph.initializers)):
        if not dtypes.is_float(tensor.dtype) or not tensor.weight.size:
            continue
        if (sources := record.sources(tensor)) and sources != [tensor.name]:
            kind = folds.kind(tensor, tensor)
        else:  # TorchScript does not say what it looked up, but equal rows do
            is_table = tensor.name.startswith("onnx::Add") and len(tensor.shape) > 2 and not tables.is_uniform(tensor)
            kind = Fold.LOOKED_UP if is_table and not tables.is_mask(tensor, False) else Fold.MOVED
        if (result := _Unfolder(work, folds, b, tensor).run(kind)) is not None:
            replacements[tensor] = result
        if kind is not Fold.LOST or result is None:
            for source in sources if sources == [tensor.name] or not folds.is_part(tensor) else ():
                holders[source].append(tensor)
    for source, tensors in holders.items():
        for tensor in tensors if len(tensors) > 1 else ():
            work.guess(tensor, f"{source} is stored in several forms, which are trained apart")
    work.replace(replacements, b.nodes)


class _Unfolder:
    def __init__(self, work: Restoration, folds: Folds, b: Builder, tensor: Constant) -> None:
        self._work, self._folds, self._b, self._tensor = work, folds, b, tensor
        self._source = next(iter(work.record.sources(tensor)), tensor.name)

    def run(self, kind: Fold) -> Tensor | None:
        methods = {Fold.BROADCAST: self._broadcast, Fold.LOOKED_UP: self._looked_up, Fold.MAPPED: self._mapped}
        if kind is Fold.MOVED or self._folds.has_only_the_shape(self._tensor, self._tensor):
            return None
        if (result := methods.get(kind, self._bias_alone)(self._tensor.values)) is None:
            return None
        result.name, result.dtype, result.shape = self._tensor.name, self._tensor.dtype, self._tensor.shape
        return result

    def _store(self, values: np.ndarray, function: str) -> Constant:
        is_as_it_was = self._folds.functions(self._tensor) - {"val"} == {function}
        name = self._work.fresh(self._source if is_as_it_was else self._source.removesuffix(DERIVED) + DERIVED)
        weight = ArrayWeight(np.array(values, self._tensor.dtype))
        stored = self._work.add(name, weight, f"recovered from {self._tensor.name}", self._tensor.name)
        if self._work.record.is_parameter and name != self._source:
            stored.metadata[FOLDED_FROM] = repr([self._source])
        return stored

    def _broadcast(self, values: np.ndarray) -> Tensor | None:
        axes = [axis for axis in range(values.ndim) if (values == values.take([0], axis)).all()]
        if tables.is_uniform(self._tensor):  # any axis could have been the repeated one, and it is usually the batch's
            axes = [axis for axis, size in enumerate(values.shape[:-1]) if size == self._folds.batch][:1] or [0]
        kept = values[tuple(slice(1 if axis in axes else None) for axis in range(values.ndim))]
        return self._b.Expand(self._store(kept, "expand"), list(values.shape)) if kept.size < values.size else None

    def _bias_alone(self, values: np.ndarray) -> Tensor | None:
        """The first step of a recurrent cell multiplies a zero state, which leaves its bias."""
        for name in (
            self._work.record.sources(self._tensor) if self._folds.functions(self._tensor) >= {"linear"} else ()
        ):
            bias = self._work.stored.get(name)
            if bias is not None and tuple(bias.shape) == values.shape[-1:] and (values == bias.values).all():
                self._work.note(bias, f"also folded into {self._tensor.name}", self._tensor.name)
                return self._b.Expand(bias, list(values.shape))
        return None

    def _looked_up(self, values: np.ndarray) -> Tensor | None:
        found = {axis: _distinct_rows(values, axis) for axis in reversed(range(values.ndim)) if values.shape[axis] > 1}
        axis = min(found, key=lambda axis: found[axis][0].size, default=None)
        if axis is None or (rows := found[axis][0]).size == values.size:
            return None
        result = self._b.Gather(self._store(rows, ""), found[axis][1])
        last = values.ndim - 1
        return result if axis == last else self._b.Transpose(result, perm=[*range(axis), last, *range(axis, last)])

    def _mapped(self, values: np.ndarray) -> Tensor | None:
        (function,) = (functions := self._folds.functions(self._tensor)) & INVERTIBLE.keys()
        is_negated = function == "exp" and "neg" in functions and bool((values < 0).all())
        with np.errstate(all="ignore"):
            original = _INVERSES[INVERTIBLE[function]](values.astype(np.float64) * (-1 if is_negated else 1))
        if not np.isfinite(original).all():
            self._work.guess(self._tensor, f"computed from {self._source}, which cannot be recovered")
            return None
        (result,) = self._b.node(INVERTIBLE[function], [self._store(original, function)])
        return self._b.Neg(result) if is_negated else result


def _distinct_rows(values: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct vectors along `axis`, and for each place which of them is there."""
    rows = np.ascontiguousarray(np.moveaxis(values, axis, -1))
    flat = rows.reshape(-1, rows.shape[-1])
    _, first, inverse = np.unique(flat.view(f"V{flat[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    return flat[first], inverse.reshape(rows.shape[:-1]).astype(np.int64)


def restore_biases(work: Restoration) -> None:
    """The dynamo exporter drops a bias that is all zeros."""
    restored = dict(work.model.initializers)
    for node in work.model.graph.all_nodes():
        if len(node.inputs) != 2 or not was_rewritten(node, "RemoveOptionalBias"):
            continue
        name = work.record.targets.get(argument(node, 2) or "", "")
        if work.record.is_parameter.get(name) and (width := _width(node)):
            if name not in restored:
                zeros = np.zeros(width, node.inputs[1].dtype)
                restored[name] = work.add(work.fresh(name), ArrayWeight(zeros), "dropped by the exporter, as all zeros")
            node.inputs.append(restored[name])


def _width(node: Node) -> int | None:
    """The number of a layer's output channels."""
    weight = node.inputs[1]
    if not is_fixed(weight.shape) or len(weight.shape) < 2 or weight.dtype is None:
        return None
    if node.kind == "ConvTranspose":
        return weight.shape[1] * node.attrs.get("group", 1)
    return weight.shape[node.kind == "Gemm" and not node.attrs.get("transB")]
