"""A graph apart from its weights, and work on it that holds for every model with that graph.

Whatever is made from a graph can depend on a weight only by reading it. So the work runs on stand-ins that note each
read, and its result serves any model with the same graph that agrees on the weights that were read.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from ..errors import ModelError
from ..ir import Constant, Model
from .handles import ArrayWeight, FileWeight, ForwardedWeight, ProtoWeight, SparseWeight, Weight

Product = TypeVar("Product")

# A Constant node with more elements than this counts as a weight, not as part of the graph.
_MAX_CONSTANT_SIZE = 4096


def slots(model: Model) -> list[Constant]:
    """The tensors that hold a model's weights, in an order that follows from its graph."""
    found = []
    for graph in model.graph.walk():
        found += graph.initializers
        values = (node.attrs.get("value") for node in graph.nodes if node.op == "Constant")
        found += [value for value in values if isinstance(value, Constant) and is_large(value)]
    return found


def weights_of(model: Model) -> list[Weight]:
    return [tensor.weight for tensor in slots(model)]


def is_large(tensor: Constant) -> bool:
    return tensor.weight.size > _MAX_CONSTANT_SIZE


class Absent(Weight):
    has_values = False

    def load(self) -> np.ndarray:
        raise ModelError(f"this {self.dtype}{list(self.shape)} weight has no values here: variants share its graph")


class _StandIn(ForwardedWeight):
    """Notes whether it was read. It copies what it reads, if that is at most `max_bytes`."""

    def __init__(self, source: Weight, max_bytes: float) -> None:
        super().__init__(source)
        self.was_read = False
        self.is_small = source.nbytes <= max_bytes

    def target(self) -> Weight:
        if not self.was_read and self.is_small and self.has_values:
            self.source = ArrayWeight(self.source.load_aligned())
        self.was_read = True
        return self.source

    def seal(self) -> None:
        if not self.was_read:
            self.source, self.has_values = Absent(self.dtype, self.shape), False


@dataclass(eq=False)
class Derivation(Generic[Product]):
    """What some work made of a template.

    Attributes:
        read: The digests of the weights that it read, by slot.
        origins: For each weight of the product, the slot that it comes from, or the weight that the work made.
    """

    template: Template
    context: object
    product: Product
    read: dict[int, bytes]
    origins: Sequence[int | Weight]

    def fits(self, context: object, weights: Sequence[Weight]) -> bool:
        return context == self.context and all(weights[slot].digest() == seen for slot, seen in self.read.items())

    def weights_from(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weights[origin] if isinstance(origin, int) else origin for origin in self.origins]


class Template:
    """A model without the values of its weights. It keeps no file alive.

    Attributes:
        model: The model, which must not be changed.
        slots: Its weights' tensors.
    """

    def __init__(self, model: Model) -> None:
        self.model = model.copy()
        self.slots = slots(self.model)
        for tensor in self.slots:
            tensor.weight = Absent(tensor.dtype, tensor.weight.shape)
        for node in self.model.graph.all_nodes():
            for value in node.attrs.values():
                if isinstance(value, Constant) and isinstance(value.weight, FileWeight):
                    value.weight = ArrayWeight(value.weight.load_aligned())
        self._lock = threading.RLock()
        self._derivations: weakref.WeakSet[Derivation[Any]] = weakref.WeakSet()

    def filled(self, weights: Sequence[Weight]) -> Model:
        model = self.model.copy()
        for tensor, weight in zip(slots(model), weights, strict=True):
            tensor.weight = weight
        return model

    def derive(
        self,
        context: object,
        weights: Sequence[Weight],
        work: Callable[[Model], tuple[Product, Sequence[Weight]]],
        max_read_bytes: float = math.inf,
        seal: bool = True,
    ) -> tuple[Derivation[Product], list[Weight]]:
        """Does `work` on the model with these weights, unless a derivation that someone still holds fits them.

        Args:
            context: All else that the work depends on.
            work: Returns its product, and the weights that go with it.
            max_read_bytes: Work that reads a larger weight is not reused, since that would mean hashing it.
            seal: Whether the product loses the values of the weights that were not read.

        Returns:
            The derivation, and the weights that go with its product for these `weights`.
        """
        with self._lock:
            for derivation in self._derivations:
                if derivation.fits(context, weights):
                    return derivation, derivation.weights_from(weights)
            stand_ins = {_StandIn(weight, max_read_bytes): slot for slot, weight in enumerate(weights)}
            product, results = work(self.filled(list(stand_ins)))
            origins = [stand_ins.get(weight, weight) for weight in results]
            derivation = Derivation(self, context, product, {}, origins)
            results = derivation.weights_from(weights)
            read = [stand_in for stand_in in stand_ins if stand_in.was_read]
            # Another kind of handle may read a stand-in later.
            is_settled = all(isinstance(origin, int | ArrayWeight | ProtoWeight | SparseWeight) for origin in origins)
            if is_settled and all(stand_in.is_small for stand_in in read):
                derivation.read = {stand_ins[stand_in]: stand_in.source.digest() for stand_in in read}
                for stand_in in stand_ins if seal else ():
                    stand_in.seal()
                self._derivations.add(derivation)
            else:
                derivation.origins = ()
            return derivation, results
