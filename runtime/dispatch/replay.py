"""Repeats a session's last call on new values of the same types, without checking or choosing anything again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...lowering.tracing.pieces import Stop
from ...lowering.tracing.program import Verdicts
from ...lowering.tracing.schedule import Stretch
from ..compile.compiler import Compiler


def _types(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (x.shape, x.dtype) if type(x) is np.ndarray else (x.aval, x.committed and x.format)
        for name, x in inputs.items()
    }


class Replay:
    """A call that was one executable, whose arguments were its weights and the caller's own arrays."""

    def __init__(
        self, compiler: Compiler, executable: Any, stretch: Stretch, stop: Stop, weights: Sequence[Any], inputs: Any
    ) -> None:
        self._compiler, self._executable, self._weights = compiler, executable, weights
        self._types = _types(inputs)
        self._reads = [tensor.name for tensor in stretch.reads]
        positions = {tensor: position for position, tensor in enumerate(stop.written)}
        self._outputs = [(tensor.name, positions[tensor]) for tensor in stretch.schedule.graph.outputs]

    def fits(self, inputs: Any) -> bool:
        try:
            return _types(inputs) == self._types
        except AttributeError:
            return False

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = [inputs[name] for name in self._reads]
        stop, results, _, table = self._compiler.run(self._executable, self._weights, arguments, None, {}, awaited=1)
        if table is not None:
            Verdicts(table, stop.messages).raise_if_failed()
        return {name: results[position] for name, position in self._outputs}
