"""Fine-tuning."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..graph import Builder, Variable
from ..graph.loading import ModelSource, load
from ..graph.parameters import select
from ..graph.saving import save
from ..lowering import Program
from ..lowering.context import Trace, tracing
from ..lowering.program import Verdicts
from ..passes import Gradient, Pipeline, Simplify
from .binding import with_initializers
from .compiler import Compiler, signature
from .devices import choose_device, put, target_for
from .inputs import check_inputs
from .tuning import Tuner


class Trainer:
    def __init__(self, model: ModelSource, loss: str, optimizer: Any, trainable: Sequence[str] = ("*",)) -> None:
        self._source = load(model)
        device = choose_device(None)
        self._compiler = Compiler(device, target_for(device, "float32"))
        self._optimizer = optimizer
        names = [tensor.name for tensor in select(self._source, trainable)]
        forward = Pipeline([Simplify(), _add_loss]).run(self._source)
        self._tuner = Tuner(forward, self._compiler.target, Pipeline([Gradient("loss", names)]), names)
        weights = {tensor.name: tensor.values for tensor in self._tuner.general.weights}
        self.parameters = put({name: np.array(weights.pop(name)) for name in names}, device)
        self._frozen = put(weights, device)
        self._state = jax.jit(optimizer.init)(self.parameters)

    def step(self, inputs: Mapping[str, Any], labels: Any) -> jax.Array:
        feed = check_inputs(self._tuner.general.model.graph.inputs, {**inputs, "labels": labels})
        program, feed = self._tuner.select(feed)
        step = functools.partial(self._step, program)
        self.parameters, self._state, loss, verdicts = self._compiler.call(
            (program, signature(feed)), step, self.parameters, self._state, self._frozen, feed, donate=(0, 1)
        )
        verdicts.raise_if_failed()
        return loss

    def _step(self, program: Program, parameters: Any, state: Any, frozen: Any, feed: Any) -> Any:
        weights = {**frozen, **parameters}
        with tracing(Trace(self._compiler.target, checks=[])) as trace:
            values = program.evaluate([weights[tensor.name] for tensor in program.weights], feed)
            outputs = program.outputs(values)
            verdicts = Verdicts.of(trace.checks or ())
        updates, state = self._optimizer.update({n: outputs[f"{n}_grad"] for n in parameters}, state, parameters)
        return optax.apply_updates(parameters, updates), state, jnp.asarray(outputs["loss"]), verdicts

    def export(self, path: str | os.PathLike[str]) -> None:
        save(with_initializers(self._source, self.parameters), path)


def _add_loss(model: Any) -> None:
    b = Builder(model)
    labels = Variable("labels", np.dtype(np.int64), ("batch",))
    loss = b.SoftmaxCrossEntropyLoss(model.graph.outputs[0], labels, ignore_index=-100)
    loss.name, loss.shape = "loss", ()
    model.graph.inputs.append(labels)
    model.graph.nodes += b.nodes
    model.graph.outputs = [loss]
