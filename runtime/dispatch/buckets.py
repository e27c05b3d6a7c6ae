"""Serves inputs whose sizes keep changing with a few programs, by padding them to capacities."""

import logging
import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ...graph.errors import InputError
from ...graph.weights.memory import aligned_bytes
from ...lowering import Program, Target
from ...lowering.specialize.padding import Bound, Padding, Unhandled, pad
from ...lowering.specialize.padding.sizes import Axis
from ..cache import Cache
from ..compile.compiler import MAX_EXECUTABLES
from ..devices import put
from .bounds import History, Shape

Arrays = Mapping[str, Any]
Selection = tuple[Program, Arrays]
Chooser = Callable[[Arrays], Selection]

# A model whose arithmetic splits one bucket further than this is better off with exact shapes.
_MAX_VARIANTS = 4
_PRODUCTS = {"Attention", "Conv", "ConvInteger", "Einsum", "Gemm", "MatMul", "MatMulInteger", "QLinearConv"}

logger = logging.getLogger("suture")


@dataclass
class _Bucket:
    """The padded models for one set of capacities, each holding for some of the lengths."""

    variants: list[tuple[Padding, Chooser]] = field(default_factory=list)
    is_open: bool = True
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class _Fit:
    padding: Padding
    lengths: Sequence[int]
    selection: Selection


class Buckets:
    """Pads the axes that have been seen to vary. Shapes that already have a program of their own keep it.

    Args:
        exact: Chooses the program for inputs as they are.
        tune: Gives such a function for another forward program, and an example of its inputs.
    """

    def __init__(
        self,
        forward: Program,
        target: Target,
        variable: Collection[str],
        exact: Chooser,
        tune: Callable[[Program, Arrays], Chooser | None],
    ) -> None:
        self._forward = forward
        self._target = target
        self._variable = variable
        self._exact = exact
        self._tune = tune
        self._history = History()
        self._buckets: Cache[_Bucket] = Cache(MAX_EXECUTABLES)
        fed = forward.model.required_inputs
        self._names = {tensor.name for tensor in fed}
        # Such an input switches between branches, as between the first step of a decoder and the later ones.
        self._flags = [tensor.name for tensor in fed if tensor.dtype == bool and tensor.shape in ((), (1,))]
        self._applies = (
            any(node.kind in _PRODUCTS for node in forward.model.graph.all_nodes())
            and all(tensor.dtype is not None and tensor.dtype != object for tensor in fed)
            and not (forward.known_inputs & self._names).difference(self._flags)
        )

    def select(self, inputs: Arrays) -> Selection:
        """The program for checked inputs and its feed, for a caller that takes the outputs as they come."""
        fit = self._fit(inputs)
        return self._exact(inputs) if fit is None or fit.padding.outputs else fit.selection

    def run(self, inputs: Arrays, execute: Callable[[Program, Arrays], dict[str, Any]], on_host: bool = False) -> Any:
        """The outputs in their true shapes. With `on_host`, those that were padded are left as NumPy arrays."""
        fit = self._fit(inputs)
        try:
            outputs = execute(*(fit.selection if fit else self._exact(inputs)))
        except InputError:
            if fit is None:
                raise
            return execute(*self._exact(inputs))  # so that the error gives the caller's own sizes
        if fit is not None:
            crops: dict[int, Callable[[np.ndarray], np.ndarray]] = {}  # the layers of a cache share their axes
            for name, axes in fit.padding.outputs.items():
                crop = crops.get(id(axes)) or crops.setdefault(id(axes), cropping(axes, fit.lengths))
                real = crop(np.asarray(outputs[name]))  # a slice on the device would be compiled for each length
                outputs[name] = real if on_host else put(real, outputs[name].sharding)
        if self._applies:
            self._history.note_outputs(getattr(value, "shape", ()) for value in outputs.values())
        return outputs

    def recall(self, calls: Iterable[Mapping[str, Shape]]) -> None:
        """Starts over as if `select` had seen inputs of these shapes, so that a resumed run pads as it would have."""
        self._history = History()
        for shapes in calls:
            self._history.bounds(shapes)

    def _fit(self, inputs: Arrays) -> _Fit | None:
        if not self._applies or len(inputs) != len(self._names):
            return None
        shapes = {name: value.shape for name, value in inputs.items()}
        bounds, lengths = self._history.bounds(shapes)
        if not bounds:
            return None
        capacities = {axis: bound.capacity for bound in bounds for axis in bound.axes}
        padded = {
            name: tuple([capacities.get((name, position), size) for position, size in enumerate(shape)])
            for name, shape in shapes.items()
        }
        flags = {name: np.array(inputs[name]) for name in self._flags}
        bucket = self._buckets.get((bounds, *padded.values(), *(flag.item() for flag in flags.values())), _Bucket)
        with bucket.lock:
            variant = next((each for each in bucket.variants if each[0].holds_for(lengths)), None)
            if variant is None and bucket.is_open:
                variant = self._extend(bucket, inputs, bounds, flags)
        if variant is None:
            return None
        padding, choose = variant
        feed = {name: _grown(value, padded[name]) for name, value in inputs.items()}
        return _Fit(padding, lengths, choose(feed | {padding.lengths_name: np.array(lengths, np.int64)}))

    def _extend(
        self, bucket: _Bucket, inputs: Arrays, bounds: Sequence[Bound], flags: Mapping[str, np.ndarray]
    ) -> tuple[Padding, Chooser] | None:
        try:
            padding = pad(self._forward, self._target, inputs, bounds, flags, self._variable)
            example = {t.name: jax.ShapeDtypeStruct(t.shape, t.dtype) for t in padding.model.required_inputs}
            if (choose := self._tune(Program(padding.model, self._variable), example)) is None:
                raise Unhandled("a shape depends on data")
        except Unhandled as reason:
            logger.info("compiling for exact shapes, since padding is not provably safe: %s", reason)
            bucket.is_open = False
            return None
        bucket.variants.append((padding, choose))
        bucket.is_open = len(bucket.variants) < _MAX_VARIANTS
        return bucket.variants[-1]


def _grown(value: Any, shape: Shape) -> Any:
    """`value` with zeros after it, aligned so that XLA on a CPU reads it in place."""
    if value.shape == shape:
        return value
    grown = aligned_bytes(math.prod(shape) * value.dtype.itemsize, np.zeros).view(value.dtype).reshape(shape)
    grown[tuple(map(slice, value.shape))] = value
    return grown


def cropping(axes: Sequence[Axis], lengths: Sequence[int]) -> Callable[[np.ndarray], np.ndarray]:
    """The function that copies the real elements out of an array with these padded axes."""
    sizes = [[factor.size.at(lengths) for factor in axis.factors] for axis in axes]
    spread = [factor.capacity for axis in axes for factor in axis.factors]
    real, shape = tuple(slice(size) for axis in sizes for size in axis), [math.prod(axis) for axis in sizes]
    return lambda value: value.reshape(spread)[real].copy().reshape(shape)
