"""Plans which rows of a batch to compute, from masks that are worked out on the host."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ...graph import Model, Tensor
from ...graph.order import needed_for
from ...lowering import Target
from ...lowering.tracing.context import Trace, tracing
from ...lowering.tracing.interpreter import Interpreter
from ...passes.rows import Plan, RowPlanner
from ..cache import Cache

# A plan, or None to compute every row, and the inputs that it adds.
Planned = tuple[Plan | None, Mapping[str, np.ndarray]]
# Planning takes as long as a small model's run, and masks repeat, above all in short batches.
_MAX_REMEMBERED = 128


class BatchPlanner:
    """Computes a batch's masks through the ops' own rules."""

    def __init__(self, model: Model, min_saved_flops: float) -> None:
        self._planner = RowPlanner(model, min_saved_flops)
        self._nodes = needed_for(model.graph.nodes, self._planner.questions)
        self._interpreter = Interpreter(model, on_host=set(self._nodes))
        read = {*self._planner.questions, *(tensor for node in self._nodes for tensor in node.inputs)}
        self._inputs = [tensor for tensor in model.required_inputs if tensor in read]
        self._remembered: Cache[Planned] = Cache(_MAX_REMEMBERED)
        self._distinct: Cache[Plan] = Cache(_MAX_REMEMBERED)

    def plan(self, inputs: Mapping[str, Any]) -> Planned:
        if any(isinstance(inputs[tensor.name], jax.ShapeDtypeStruct | jax.core.Tracer) for tensor in self._inputs):
            return None, {}
        values = {tensor: np.asarray(inputs[tensor.name]) for tensor in self._inputs}
        digest = hashlib.sha256(b"".join(value.tobytes() for value in values.values())).digest()
        return self._remembered.get(digest, lambda: self._plan(values))

    def _plan(self, values: dict[Tensor, np.ndarray]) -> Planned:
        with tracing(Trace(Target())):
            self._interpreter.run(self._nodes, values)
        if (planned := self._planner.plan({t: np.asarray(values[t]) for t in self._planner.questions})) is None:
            return None, {}
        return self._distinct.get(planned[0], lambda: planned[0]), planned[1]
