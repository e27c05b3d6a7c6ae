"""Fine-tuning."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...graph import Variable
from ...graph.errors import InputError, OptionError, suggestion
from ...graph.io.loading import ModelSource, load
from ...graph.parameters.selection import Patterns
from ...passes import Pipeline
from ...passes.training.lora import LoRA
from ..compile.compiler import Compiler
from ..devices import Device, target_for
from ..dispatch.inputs import check_inputs
from ..interop.callers_stream import Ordering
from ..sharding import Placement, ShardRules
from ..weights.overrides import Supplied, borrow, named_values
from .batches import checked_parts
from .engine import Engine, Part
from .interrupts import uninterrupted
from .network import Network
from .recipe import LossSpec, Recipe, TrainingWarning
from .run import Run
from .saving import Saving


class Trainer(Saving):
    """Fine-tunes an ONNX model. A step is one executable, which updates the weights in place.

    Args:
        model: A `Model`, or anything that `load` takes.
        loss: "cross_entropy", "binary_cross_entropy", "mse" or "l1"; a `passes.Loss`, for their options; the name of
            an output; a list of these, or a dict of them by output, to be summed; or a function
            `loss(outputs, labels)` in JAX, which also gets `inputs=` and a PRNG `key=` if it has such parameters.
        optimizer: Any from Optax. By default AdamW at 2e-5, with no weight decay.
        trainable: Patterns for the weights to train, by name or module path. By default every parameter or, if the
            model has adapters, only those.
        frozen: Patterns for weights to leave out of `trainable`.
        loss_parameters: Initial values by name for the loss function's own weights, which it gets as a third argument.
        lora: Adds low-rank adapters, such as `passes.LoRA(["q_proj", "v_proj"], rank=8)`.
        accumulate: How many calls of `step` make one update.
        recompute: Saves memory by computing activations again for the backward pass. A size such as "2GB" is a budget.
        keep_gradients: Keeps `gradients` on a GPU, at the cost of their memory. A CPU always does.
        dropout: False leaves Dropout off.
        update_statistics: False keeps every BatchNormalization in inference mode, as a frozen one always is.
        precision: "float32", "tf32", "bfloat16" or "float16". Trained weights stay float32.
        seed: Seeds Dropout and the other random ops.
        mesh: Devices to split each batch over. With several hosts, each passes the whole batch.
        shard: Patterns for the weights that are split over the mesh, with their optimizer state; or a
            `PartitionSpec` for each pattern.

    The other options are those of `compile`.

    Example:
        trainer = suture.Trainer("model.onnx", loss="cross_entropy", optimizer=optax.adamw(2e-5))
        loss = trainer.step({"input_ids": ids, "attention_mask": mask}, labels)
        trainer.export("tuned.onnx")
    """

    def __init__(
        self,
        model: ModelSource,
        loss: LossSpec = "cross_entropy",
        optimizer: optax.GradientTransformation | None = None,
        trainable: Patterns | None = None,
        *,
        frozen: Patterns = (),
        loss_parameters: Mapping[str, Any] | None = None,
        lora: LoRA | None = None,
        accumulate: int = 1,
        recompute: bool | int | str = False,
        keep_gradients: bool = False,
        dropout: bool = True,
        update_statistics: bool = True,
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
        for name, value, least in (("accumulate", accumulate, 1), ("seed", seed, 0)):
            if not isinstance(value, int | np.integer) or value < least:
                raise OptionError(f"{name} must be an integer of at least {least}; found {value!r}")
        placement = Placement(device, mesh)
        self.device = placement.device
        target = target_for(self.device, precision)
        network = Network(
            source := load(model),
            initializers=initializers,
            trainable=trainable,
            frozen=frozen,
            lora=lora,
            pipeline=pipeline,
            precision=precision,
            recompute=recompute,
            dropout=dropout,
            update_statistics=update_statistics,
            dump_dir=dump_dir,
        )
        self._recipe = recipe = Recipe(network, loss, loss_parameters, optimizer, target, mesh is None, keep_gradients)
        weights = [*network.source.initializers.values(), *recipe.criterion.parameters]
        placement.shard([tensor for tensor in weights if tensor not in network.statistics], shard)
        self._ordering = Ordering(self.device, stream)
        self._compiler = Compiler(self.device, target, deterministic, dump_dir)
        self._engine = Engine(recipe, self._compiler, placement)
        self._run = Run(int(seed))
        self._accumulate = int(accumulate)
        self._name = os.fspath(model) if isinstance(model, str | os.PathLike) else source.graph.name

    def step(self, inputs: Mapping[str, Any], labels: Any = None, *, stream: Any = None) -> jax.Array:
        """Trains on one batch, and returns its loss before the update.

        Bad inputs or labels raise. A loss or gradient that is not finite gives a `TrainingWarning`. Either way the
        weights and the optimizer stay as they were.
        """
        return self._ordered(self._step, inputs, labels, stream)

    def _step(self, parts: list[Part]) -> jax.Array:
        engine, run = self._engine, self._run
        with uninterrupted():  # between donating the state and getting it back, Ctrl-C would lose it
            is_whole = self._accumulate == len(parts) == 1 and run.pending is None
            if is_whole and (result := engine.step(parts[0], run.key)):
                run.steps += 1
                self._review(result[1])
                return result[0]
            statistics = run.pending[0].statistics if run.pending else {}
            batch = engine.measure(parts, run.key, statistics, training=True)
            loss = jnp.copy(batch[0].loss)
            run.pending = engine.merge(run.pending, batch)
            run.steps, run.pending_steps = run.steps + 1, run.pending_steps + 1
            if run.pending_steps >= self._accumulate:
                self.flush()
            return loss

    def flush(self) -> None:
        """Updates from the gradients that have accumulated so far, if any have."""
        with uninterrupted():
            if self._run.pending:
                report = self._engine.apply(self._run.pending[0])
                self._run.pending, self._run.pending_steps = None, 0
                self._review(report)

    def _review(self, report: jax.Array) -> None:
        loss, self._run.gradient_norm = np.asarray(report).tolist()
        if np.isfinite([loss, self._run.gradient_norm]).all():
            return
        self._run.skipped += 1
        if not np.isfinite(loss):
            cause = f"the loss is not finite ({loss})"
        elif self.loss_scale is None:
            cause = "a gradient is not finite"
        else:
            cause = f"a float16 gradient is not finite, so the loss scale is now {self.loss_scale:g}"
        message = f"step {self._run.steps} was skipped, and the weights are unchanged: {cause}"
        warnings.warn(message, TrainingWarning, stacklevel=2)

    def evaluate(self, inputs: Mapping[str, Any], labels: Any = None, *, stream: Any = None) -> jax.Array:
        """The batch's loss with the current weights, in inference mode."""

        def loss(parts: list[Part]) -> jax.Array:
            return self._engine.measure(parts, self._run.key, {}, training=False)[0].loss

        return self._ordered(loss, inputs, labels, stream)

    def predict(self, inputs: Mapping[str, Any], *, stream: Any = None) -> dict[str, jax.Array]:
        """The model's outputs with the current weights, in inference mode."""

        def outputs(feed: Mapping[str, Any]) -> dict[str, jax.Array]:
            parts = checked_parts(self._recipe.network.inference.graph.inputs, feed)
            results = [self._engine.predict(part, self._run.key) for part, _ in parts]
            with jax.enable_x64(True):
                return results[0] if len(results) == 1 else {n: _joined([r[n] for r in results]) for n in results[0]}

        return self._ordering.run(outputs, self._as_mapping(inputs), stream)

    def compute_gradients(self, inputs: Mapping[str, Any], labels: Any = None) -> dict[str, jax.Array]:
        """The gradients that a step on this batch would find. Nothing changes."""

        def gradients(parts: list[Part]) -> dict[str, jax.Array]:
            return self._engine.unscaled(self._engine.measure(parts, self._run.key, {}, training=True)[0])

        return self._ordered(gradients, inputs, labels, None)

    def count_terms(self, inputs: Mapping[str, Any], labels: Any = None) -> int:
        """How many terms this batch's loss is the mean of: its weight in a mean over batches."""
        criterion = self._recipe.criterion
        return criterion.count(*criterion.separate(self._as_mapping(inputs), labels))

    def _ordered(self, function: Any, inputs: Mapping[str, Any], labels: Any, stream: Any) -> Any:
        """`function` of the checked batch, in order with the caller's stream."""
        inputs = self._as_mapping(inputs)
        named = labels if isinstance(labels, Mapping) else {None: labels}

        def run(arrays: Mapping[Any, Any]) -> Any:
            received = {key: arrays["labels", key] for key in named}
            own, checked = self._recipe.criterion.separate(
                {name: arrays[name] for name in inputs}, received if named is labels else received[None]
            )
            return function(checked_parts(self._recipe.network.training.graph.inputs, own, checked))

        both: dict[Any, Any] = {**inputs, **{("labels", key): value for key, value in named.items()}}
        return self._ordering.run(run, both, stream)

    def _as_mapping(self, inputs: Any) -> Mapping[str, Any]:
        network = self._recipe.network
        if not isinstance(inputs, Mapping):
            check_inputs(network.source.graph.inputs, inputs)  # raises, with the names that it expects
        return network.without_switches(inputs)

    @property
    def parameters(self) -> dict[str, jax.Array]:
        """The trainable weights, by their names in the file. They stay valid: the next step works on a copy."""
        arrays = self._engine.lend("parameters")
        return {tensor.name: arrays[tensor.name] for tensor in self._recipe.trained}

    @property
    def gradients(self) -> dict[str, jax.Array]:
        """The gradients of the last update, before any clipping. Empty until there has been one."""
        if not self._recipe.keeps_gradients:
            raise OptionError("on a GPU the gradients are kept only with keep_gradients=True; or use compute_gradients")
        return self._engine.lend("gradients")

    @property
    def gradient_norm(self) -> float | None:
        """The norm of all the gradients of the last update, before any clipping."""
        return self._run.gradient_norm

    @property
    def statistics(self) -> dict[str, jax.Array]:
        """The running statistics that training updates."""
        return self._engine.lend("statistics")

    @property
    def optimizer_state(self) -> Any:
        """The state of the Optax optimizer."""
        return self._engine.lend("optimizer")

    def set_parameters(self, values: Supplied) -> None:
        """Replaces the named trainable weights or running statistics with copies of `values`."""
        engine, state = self._engine, self._engine.state
        current, replaced = state.parameters | state.statistics, {}
        for name, value in named_values(values).items():
            if name not in current:
                raise InputError(f"{name!r} is not among the trained weights.{suggestion(str(name), current)}")
            weight = borrow(Variable(name, current[name].dtype, current[name].shape), value)
            replaced[name] = engine.placement.own(weight.load(), engine.placement.of(name))
        parameters, statistics = (
            {n: replaced.get(n, v) for n, v in d.items()} for d in (state.parameters, state.statistics)
        )
        engine.state = replace(state, parameters=parameters, statistics=statistics)

    @property
    def step_count(self) -> int:
        """How many batches have been trained on, skipped ones included."""
        return self._run.steps

    @property
    def skipped_steps(self) -> int:
        """How many updates were left out because their loss or gradient was not finite."""
        return self._run.skipped

    @property
    def loss_scale(self) -> float | None:
        scale = self._engine.state.loss_scale
        return None if scale is None else float(scale)

    @property
    def compile_count(self) -> int:
        """How many executables have been made for batches."""
        return self._compiler.compile_count


def _joined(parts: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(parts) if parts[0].ndim else jnp.stack(parts)
