"""A compiled model with its weights."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx

from ..graph import Tensor, dtypes
from ..graph.errors import InputError, suggestion
from ..graph.loading import ModelSource, load
from ..passes import Pipeline
from .binding import Binding
from .compiler import Compiler
from .defaults import default_pipeline
from .devices import Device, choose_device, target_for
from .inputs import check_inputs


@dataclass(frozen=True)
class ValueDescription:
    """An input or output, as onnxruntime's NodeArg describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, tensor: Tensor) -> "ValueDescription":
        element = "?" if tensor.dtype is None else onnx.TensorProto.DataType.Name(dtypes.to_onnx(tensor.dtype))
        return cls(tensor.name, f"tensor({element.lower()})", list(tensor.shape or ()))


class Session:
    """A model that is ready to run. It compiles once for each input signature, and threads may share it.

    Args:
        model: A `Model`, or anything that `load` takes.
        initializers: Weights that replace the file's, by name.
        device: "cpu", "gpu", "gpu:1" or a JAX device. By default the GPU when there is one.
        precision: "float32", or "tf32" to let a GPU's matrix products round their inputs.
        pipeline: The passes to run first, in place of the default ones.
        dump_dir: A folder for the graph after each pass.
        seed: Seeds the random ops.

    Example:
        logits = suture.compile("model.onnx")({"input_ids": ids})["logits"]
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        initializers: Mapping[str, Any] | None = None,
        device: str | Device | None = None,
        precision: str = "float32",
        deterministic: bool = False,
        stream: Any = None,
        pipeline: Pipeline | str | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
    ) -> None:
        self.device = choose_device(device)
        self._compiler = Compiler(self.device, target_for(self.device, precision), deterministic, dump_dir)
        passes = default_pipeline() if pipeline is None else Pipeline(pipeline)
        self._binding = Binding(load(model), initializers or {}, passes, self._compiler, dump_dir)
        self._keys = ((seed, run) for run in itertools.count())

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        """The outputs by name, on the device."""
        key = np.array(next(self._keys), np.uint32) if self._binding.tuner.general.is_random else None
        inputs = check_inputs(self._binding.model.graph.inputs, inputs)
        outputs = self._binding.run(inputs, key)
        return {tensor.name: outputs[tensor.name] for tensor in self._binding.model.graph.outputs}

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all, as NumPy arrays, like onnxruntime's `run`."""
        available = [tensor.name for tensor in self._binding.model.graph.outputs]
        for name in output_names or ():
            if name not in available:
                raise InputError(f"the model has no output {name!r}.{suggestion(name, available)}")
        outputs = self(input_feed)
        return [jax.tree.map(np.array, outputs[name]) for name in output_names or available]

    def get_inputs(self) -> list[ValueDescription]:
        return [ValueDescription.of(tensor) for tensor in self._binding.model.required_inputs]

    def get_outputs(self) -> list[ValueDescription]:
        return [ValueDescription.of(tensor) for tensor in self._binding.model.graph.outputs]

    @property
    def initializers(self) -> dict[str, jax.Array]:
        """The weights, by their names in the file."""
        return self._binding.initializers

    @property
    def compile_count(self) -> int:
        return self._compiler.compile_count
