"""The model that is being tuned: what is trained in it, and its graph in each mode."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...graph import Builder, Constant, Model, dtypes, infer_types, prune
from ...graph.edit import substitute
from ...graph.errors import OptionError
from ...graph.parameters.module_paths import uses
from ...graph.parameters.selection import Patterns, as_patterns, select
from ...graph.weights.aliases import unshare
from ...graph.weights.handles import ArrayWeight
from ...passes import Gradient, Pipeline
from ...passes.training.lora import LoRA, MergeLoRA, adapters
from ...passes.training.modes import InferenceMode, TrainingMode, statistics, updated_statistics
from ...passes.training.recompute import Recompute
from ...passes.training.untie import Untie
from ..options import pipeline_for, split_before
from ..weights.overrides import Supplied, with_initializers


class Network:
    """Holds no array on any device.

    Attributes:
        source: The user's model, with adapters if it is to have any. Exports start from it.
        trained: The initializers of `source` that the optimizer changes.
        statistics: The running statistics that a step updates.
        late_passes: The part of the user's pipeline that must follow Gradient.
    """

    def __init__(
        self,
        model: Model,
        *,
        initializers: Supplied | None = None,
        trainable: Patterns | None = None,
        frozen: Patterns = (),
        lora: LoRA | None = None,
        pipeline: Pipeline | str | None = None,
        precision: str = "float32",
        recompute: bool | int | str = False,
        dropout: bool = True,
        update_statistics: bool = True,
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        passes = pipeline_for(pipeline, precision)
        if any(isinstance(step, Gradient) for step in passes):
            raise OptionError("the Trainer adds the gradient pass itself; leave it out of pipeline=")
        adapting = [step for step in Pipeline([*([lora] if lora else []), passes]) if isinstance(step, LoRA)]
        others = Pipeline(step for step in passes if not isinstance(step, LoRA))
        self._passes, self.late_passes = split_before(others, "assign-streams", "recompute")
        if recompute is not False:
            self.late_passes = Pipeline([Recompute(None if recompute is True else recompute), self.late_passes])
        Pipeline([self._passes, Gradient()])  # refuses a pass that would merge what is to be trained
        self.source = with_initializers(model, initializers)
        unshare(self.source)
        self.source = Pipeline([Untie(), *adapting]).run(self.source)
        self.dump_dir = dump_dir
        self._switches = {
            tensor.name
            for tensor in self.source.required_inputs
            if tensor.dtype == bool and {(node.kind, k) for node, k in uses(tensor)} == {("Dropout", 2)}
        }
        self._is_float16 = precision == "float16"
        kept = {tensor.name for tensor in select(self.source, frozen)}
        self.trained = self._select(trainable, kept)
        self._mode = TrainingMode(dropout, self._fixed_statistics(kept, update_statistics))
        stored = self.source.initializers
        self.statistics = [stored[name] for name in updated_statistics(self.training) if name in stored]

    def _select(self, trainable: Patterns | None, frozen: set[str]) -> list[Constant]:
        if trainable is None:
            trainable = [tensor.name for tensor in adapters(self.source)] or "*"
        chosen = {tensor.name for tensor in select(self.source, as_patterns(trainable))} - frozen
        trained = [tensor for name, tensor in self.source.initializers.items() if name in chosen]
        for tensor in trained:
            if not dtypes.is_float(tensor.dtype):
                raise OptionError(f"{tensor.name!r} is {tensor.dtype}, which has no gradient; adapt it with lora=")
        return trained

    def _fixed_statistics(self, frozen: set[str], update: bool) -> list[str]:
        """A layer keeps its statistics if they are frozen, or if neither its scale nor its bias is trained."""
        trained = set(self.trained)
        return [
            tensor.name
            for node in self.source.graph.all_nodes()
            for tensor in statistics(node)
            if not update or tensor.name in frozen or tensor in trained or trained.isdisjoint(node.inputs[1:3])
        ]

    @property
    def needs_loss_scaling(self) -> bool:
        return self._is_float16 or any(tensor.dtype == np.float16 for tensor in self.training.graph.defined())

    @functools.cached_property
    def training(self) -> Model:
        return self._forward(self._mode, self.dump_dir)

    @functools.cached_property
    def inference(self) -> Model:
        return self._forward(InferenceMode(), None)

    def _forward(self, mode: TrainingMode | InferenceMode, dump_dir: str | os.PathLike[str] | None) -> Model:
        model = Pipeline([self._master_weights, mode, self._passes]).run(self.source, dump_dir)
        prune(model)
        model.graph.inputs = [tensor for tensor in model.graph.inputs if tensor.name not in self._switches]
        infer_types(model)
        return model

    def without_switches(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """`inputs`, less any that only tell Dropout its mode, which the Trainer sets itself."""
        return {name: value for name, value in inputs.items() if name not in self._switches}

    def _master_weights(self, model: Model) -> None:
        """Makes every weight a plain initializer, and those trained in 16 bits float32 ones that are cast for use."""
        model.graph.inputs = model.required_inputs
        b, stored = Builder(model), model.initializers
        narrow = [stored[tensor.name] for tensor in self.trained if tensor.dtype.itemsize < 4]
        casts = {tensor: b.Cast(tensor, to=dtypes.to_onnx(tensor.dtype)) for tensor in narrow}
        substitute(model, dict(casts.items()))
        for tensor in narrow:
            tensor.values = master_values(tensor)
        model.graph.nodes[:0] = b.nodes

    def exported(self, values: Mapping[str, Any], merge: bool) -> Model:
        """The source in inference mode, with those of `values` that are its own."""
        stored = self.source.initializers
        own = {name: value.astype(stored[name].dtype, copy=False) for name, value in values.items() if name in stored}
        return Pipeline([InferenceMode(), *([MergeLoRA()] if merge else [])]).run(with_values(self.source, own))


def with_values(model: Model, values: Mapping[str, np.ndarray]) -> Model:
    """A model that reads `values` in place, and so is to be written before they change."""
    model = model.copy()
    for name, tensor in model.initializers.items():
        if name in values:
            tensor.weight = ArrayWeight(values[name])
    return model


def master_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def master_values(tensor: Constant) -> np.ndarray:
    """A copy, read so that the file's pages do not stay resident beside it."""
    return tensor.weight.load_aligned().astype(master_dtype(tensor.dtype), copy=False)
