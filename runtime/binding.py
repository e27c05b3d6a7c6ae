"""A model together with its weights on a device."""

import os
from collections.abc import Mapping
from typing import Any

import jax

from ..graph import Model
from ..graph.errors import InputError, suggestion
from ..passes import Pipeline
from .compiler import Compiler
from .devices import put
from .execution import execute
from .inputs import check_array
from .tuning import Tuner


class Binding:
    """Runs the passes on a model, and keeps its weights on the compiler's device.

    Attributes:
        model: The model after the passes.
        weights: The arrays that its programs take as arguments, by name.
    """

    def __init__(
        self,
        source: Model,
        initializers: Mapping[str, Any],
        pipeline: Pipeline,
        compiler: Compiler,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._source = with_initializers(source, initializers)
        self._compiler = compiler
        self.model = pipeline.run(self._source, dump_dir)
        self.tuner = Tuner(self.model, compiler.target, dump_dir=dump_dir)
        self.weights = {tensor.name: put(tensor.values, compiler.device) for tensor in self.tuner.general.weights}

    def run(self, inputs: Mapping[str, Any], key: Any) -> dict[str, Any]:
        program, inputs = self.tuner.select(inputs)
        return execute(self._compiler, program, self.weights, inputs, key)

    @property
    def initializers(self) -> dict[str, jax.Array]:
        return {
            name: self.weights[name] if name in self.weights else put(tensor.values, self._compiler.device)
            for name, tensor in self._source.initializers.items()
        }


def with_initializers(model: Model, values: Mapping[str, Any]) -> Model:
    """A copy of `model` whose named initializers hold copies of `values`."""
    model = model.copy()
    initializers = model.initializers
    for name, value in values.items():
        if name not in initializers:
            raise InputError(f"the model has no initializer {name!r}.{suggestion(name, initializers)}")
        initializers[name].values = check_array(initializers[name], value, "initializer")
    return model
