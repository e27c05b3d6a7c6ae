"""Measures which rows of a batch must be computed, from masks that are worked out on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ...graph import Model
from ...graph.errors import InputError
from ...lowering import Target
from ...lowering.tracing.context import on_host
from ...lowering.tracing.interpreter import Interpreter
from ...passes import FuseAttention, Pass, Pipeline
from ...passes.rows import EliminateDeadRows, Hardware, Need, RowPlanner


class BatchPlanner(RowPlanner):
    """For a static model. Any capacities between a batch's `need(inputs).sizes` and `limits` serve it exactly.

    Args:
        devices: Over how many a batch is split.
        recomputes: Whether `Recompute` follows, which could not repeat a dropout inside the attention op.
    """

    def __init__(self, model: Model, target: Target = Target(), devices: int = 1, recomputes: bool = False) -> None:  # noqa: B008
        self._raising = FuseAttention(dropout=not recomputes)
        raised = Pipeline([self._raising]).run(model)
        hardware = Hardware(target.packs_attention or devices > 1, target.fused_attention_types, devices)
        with on_host():
            super().__init__(raised, Interpreter(raised).host_function, hardware)

    def need(self, inputs: Mapping[str, Any]) -> Need | None:
        """What a batch needs. None if its masks are abstract, or hold an error that the executable is to report."""
        arrays = []
        for name in self.inputs:
            if isinstance(inputs[name], jax.ShapeDtypeStruct | jax.core.Tracer):
                return None
            arrays.append(np.asarray(inputs[name]))
        try:
            with on_host():
                return self.measure(arrays)
        except (InputError, IndexError):
            return None

    def passes(self, capacities: Sequence[int]) -> list[Pass]:
        """The passes that pack the static model to these capacities."""
        layout = self.layout(capacities)
        return [] if layout is None else [self._raising, EliminateDeadRows(layout[0])]
