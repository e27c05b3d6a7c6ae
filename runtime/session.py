"""A compiled model with its weights."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..graph.errors import InputError, suggestion
from ..graph.io.loading import ModelSource, load
from ..graph.stream_plan import check_plan
from ..passes import Pipeline
from .compile.compiler import Compiler
from .defaults import pipeline_for
from .devices import Device, raise_if_out_of_memory, target_for
from .interop.callers_stream import Ordering
from .interop.descriptions import ValueDescription
from .sharding import Placement, ShardRules
from .weights.binding import Binding
from .weights.overrides import Supplied


class Session:
    """A model that is ready to run. It compiles once for each input signature, and threads may share it.

    Args:
        model: A `Model`, or anything that `load` takes.
        initializers: Weights that replace the file's: arrays by name, a state dict or a safetensors file. They are
            copied.
        device: "cpu", "gpu", "gpu:1" or a JAX device. By default the GPU when there is one.
        precision: "float32"; "tf32" to let a GPU's matrix products round their inputs; "bfloat16" or "float16".
        deterministic: Makes two runs on a GPU give the same bits, as they always do on a CPU.
        stream: A PyTorch or CuPy stream, or a raw handle, to order every run with. It is only borrowed.
        pipeline: The passes to run first, in place of the default ones.
        dump_dir: A folder for the graph after each pass, and for each executable's StableHLO and optimized HLO.
        seed: Seeds the random ops.
        mesh: Devices to split each batch over.
        shard: Patterns for the weights to split over the mesh, or a PartitionSpec for each pattern.

    Example:
        logits = suture.compile("model.onnx")({"input_ids": ids})["logits"]
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        initializers: Supplied | None = None,
        device: str | Device | None = None,
        precision: str = "float32",
        deterministic: bool = False,
        stream: Any = None,
        pipeline: Pipeline | str | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        mesh: jax.sharding.Mesh | None = None,
        shard: ShardRules = (),
    ) -> None:
        placement = Placement(device, mesh)
        if shard:
            model = load(model)
            placement.shard(list(model.initializers.values()), shard)
        self.device = placement.device
        self._ordering = Ordering(self.device, stream)
        self._compiler = Compiler(self.device, target_for(self.device, precision), deterministic, dump_dir)
        passes = pipeline_for(pipeline, precision)
        self._binding = Binding(model, initializers, passes, self._compiler, dump_dir, placement)
        check_plan(self._binding.source.graph)
        self._output_names = [tensor.name for tensor in self._binding.model.graph.outputs]
        self._keys = zip(itertools.repeat(seed), itertools.count())  # unlike a generator, safe across threads

    def __call__(
        self, inputs: Mapping[str, Any], *, stream: Any = None, out: Mapping[str, Any] | None = None
    ) -> dict[str, jax.Array]:
        """The outputs by name, on the device.

        Args:
            inputs: Arrays by name. Another library's GPU tensors are read in place where their layout allows.
            stream: Takes the place of the session's stream for this run. The run follows the work already on it, and
                later work on it sees the outputs.
            out: The caller's own buffers, by output name, to copy results into.
        """
        return self._ordering.run(self._run, inputs, stream, out)

    def _run(self, inputs: Mapping[str, Any], on_host: bool = False) -> dict[str, jax.Array]:
        key = np.array(next(self._keys), np.uint32) if self._binding.tuner.forward.is_random else None
        return self._binding.run(inputs, key, on_host)

    def _run_for_host(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._run(inputs, on_host=True)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all, as NumPy arrays, like onnxruntime's `run`."""
        for name in output_names or ():
            if name not in self._output_names:
                raise InputError(f"the model has no output {name!r}.{suggestion(name, self._output_names)}")
        outputs = self._ordering.run(self._run_for_host, input_feed)
        try:
            return [_on_host(outputs[name]) for name in output_names or self._output_names]
        except jax.errors.JaxRuntimeError as error:  # a GPU may report a failure only once the result is read
            raise_if_out_of_memory(error, self.device)
            raise

    def update_initializers(self, initializers: Supplied) -> None:
        """Swaps the named weights for copies of these, with no compile. A call in flight ends on the old ones."""
        self._binding.update(initializers)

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


def _on_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return np.array(value) if isinstance(value, jax.Array) else value
