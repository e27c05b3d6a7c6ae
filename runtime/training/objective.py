"""A model joined to its loss, with or without the gradient."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...graph import Builder, Model, Tensor, Variable, prune
from ...graph.errors import OptionError
from ...graph.gc_pause import collector_paused
from ...passes import Gradient, Pipeline
from ...passes.training.modes import updated_statistics
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.executor import Executor
from ..dispatch.history import History
from .criteria import Arrays, Criterion, Probe
from .update import Measured


class Objective:
    """The graph from a batch to its loss, its gradients and the next running statistics.

    It has no other outputs, since anything that is an output must be computed in full.

    Args:
        variable: The initializers whose values change.
        wrt: The parameters to differentiate; None for a graph that only evaluates.
        scaled: Adds an input that multiplies the gradients, to keep them within float16.

    Attributes:
        loss: The name of the loss.
        reached: Those of `wrt` that the loss depends on. Each has the output `<name>_grad`.
        terms: The name of the number of terms in the loss, if the graph shows it.
        statistics: The output that holds the next value of each running statistic.
        scale: The name of the input for the loss scale, if there is one.
    """

    @collector_paused()
    def __init__(
        self,
        forward: Model,
        criterion: Criterion,
        example: tuple[Arrays, Any, Probe],
        executor: Executor,
        *,
        variable: Collection[str],
        wrt: Sequence[str] | None = None,
        scaled: bool = False,
        straight_through: bool = True,
        late_passes: Pipeline | None = None,
        history: History | None = None,
    ) -> None:
        self.model = model = forward.copy()
        graph = model.graph
        self.statistics = updated_statistics(model)
        tracked = [tensor for tensor in graph.outputs if tensor.name in self.statistics.values()]
        b = Builder(model)
        loss, self.labels = criterion.build(b, *example)
        loss.name, loss.shape = b.names.fresh("loss"), ()
        self.loss, self.scale = loss.name, None
        terms = criterion.count(b, loss)
        self.terms = terms and terms.name
        graph.outputs = [loss, *tracked, *([terms] if terms else [])]
        differentiated = loss
        if scaled:
            self.scale = b.names.fresh("loss_scale")
            graph.inputs.append(scale := Variable(self.scale, np.dtype(np.float32), ()))
            differentiated = b.Mul(loss, b.cast(scale, loss.dtype))
            differentiated.name, differentiated.shape = b.names.fresh("scaled_loss"), ()
            graph.outputs.append(differentiated)
        graph.nodes += b.nodes
        prune(model)
        self.finish = Pipeline()
        gradient = Gradient(differentiated.name, straight_through=straight_through)
        self.reached = [] if wrt is None else _reached(model, gradient, wrt)
        if wrt is not None:
            self.finish = Pipeline([replace(gradient, wrt=self.reached), late_passes or Pipeline()])
        self.dispatcher = Dispatcher(model, executor, self.finish, variable, history)

    def feed(self, inputs: Arrays, labels: Any, scale: Any = None) -> dict[str, Any]:
        """The graph's inputs, from checked model inputs and labels."""
        feed = dict(inputs)
        for tensor, array in zip(self.labels, jax.tree.leaves(labels)):
            feed[tensor.name] = _as_declared(tensor, array)
        return feed if self.scale is None else feed | {self.scale: scale}

    def measured(self, outputs: Arrays) -> Measured:
        return Measured(
            outputs[self.loss],
            {name: outputs[f"{name}_grad"] for name in self.reached},
            {name: outputs[output] for name, output in self.statistics.items()},
            outputs[self.terms] if self.terms else None,
        )

    def finished(self) -> Model:
        """The graph with its gradient, as a user may save it."""
        model = self.model.copy()
        model.graph.outputs = [tensor for tensor in model.graph.outputs if tensor.name != self.terms]
        prune(model)
        return self.finish.run(model)


def _as_declared(tensor: Tensor, array: Any) -> Any:
    """Labels in the graph's type, and without the axes of size one that a column of them has."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return array
    if tensor.shape is not None and len(tensor.shape) == 1 and array.ndim > 1 and array.size == array.shape[0]:
        array = array.reshape(-1)
    elif tensor.shape is not None and array.ndim < len(tensor.shape):
        array = array.reshape(array.shape + (1,) * (len(tensor.shape) - array.ndim))
    with jax.enable_x64(True):
        return array if array.dtype == tensor.dtype else array.astype(tensor.dtype)


def _reached(model: Model, gradient: Gradient, names: Sequence[str]) -> list[str]:
    stored = model.initializers
    kept = [name for name in names if name in stored]
    unreached = set(replace(gradient, wrt=kept).unreached(model) if kept else ())
    if not (reached := [name for name in kept if name not in unreached]):
        raise OptionError("the loss depends on none of the trainable parameters")
    return reached
