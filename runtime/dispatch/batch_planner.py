"""Measures which rows of a batch must be computed, from masks that are worked out on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...graph import Model
from ...graph.order import needed_for
from ...lowering import Target
from ...lowering.tracing.context import Trace, tracing
from ...lowering.tracing.interpreter import Interpreter
from ...passes import Pass
from ...passes.rows import EliminateDeadRows, Need, RowPlanner


class BatchPlanner(RowPlanner):
    """Computes a batch's masks through the ops' own rules.

    Any capacities between a batch's `need(inputs).sizes` and `limits` serve it exactly.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._nodes = needed_for(model.graph.nodes, self.questions)
        self._interpreter = Interpreter(model, on_host=set(self._nodes))
        read = {*self.questions, *(tensor for node in self._nodes for tensor in node.inputs)}
        self._inputs = [tensor for tensor in model.required_inputs if tensor in read]

    def need(self, inputs: Mapping[str, Any]) -> Need | None:
        """What a batch needs, or None if its masks are abstract."""
        if any(isinstance(inputs[tensor.name], jax.ShapeDtypeStruct | jax.core.Tracer) for tensor in self._inputs):
            return None
        values = {tensor: np.asarray(inputs[tensor.name]) for tensor in self._inputs}
        with tracing(Trace(Target())):
            self._interpreter.run(self._nodes, values)
        return self.measure({tensor: np.asarray(values[tensor]) for tensor in self.questions})

    def passes(self, capacities: Sequence[int]) -> list[Pass]:
        """The passes that pack the static model to these capacities."""
        plan = self.plan(capacities)
        return [] if plan is None else [EliminateDeadRows(plan)]
