"""Runs a program to its end: compiled pieces, and between them whatever only the host can do."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np

from ...graph import Node, Tensor
from ...lowering import Program
from ...lowering.tracing.context import Trace, current, is_known, tracing
from ...lowering.tracing.interpreter import Body
from ...lowering.tracing.pieces import Answers, Stop, trace_piece
from ...lowering.tracing.program import Known, Verdicts, unwrap
from ...lowering.tracing.schedule import Schedule, Stretch
from ..compile.compiler import Compiler, signature
from ..weights.prepared import with_prepared
from .replay import Replay

# The cache holds the pieces of this many calls, such as a step's and an evaluation's, or each would evict the next's.
_CALLS_KEPT = 4


def execute(
    compiler: Compiler,
    program: Program,
    weights: Mapping[str, Any],
    inputs: Mapping[str, Any],
    key: Any = None,
    remember: Callable[[Replay], None] | None = None,
) -> dict[str, Any]:
    """The program's outputs. It is one executable unless a shape depends on data, or a node needs the host.

    `remember` gets the means to repeat the call, if the same executable would serve all inputs of these types.
    """
    schedule, graph = program.schedule, program.model.graph
    values: dict[Tensor, Any] = {**program.defaults}
    overrides = {}
    for tensor in graph.inputs:
        if (name := tensor.name) not in inputs:
            continue
        if tensor in schedule.weights:
            overrides[name] = inputs[name]
        else:
            values[tensor] = Known(inputs[name]) if tensor in schedule.early.inputs else inputs[name]
    run = _Run(compiler, program, with_prepared(program, {**weights, **overrides} if overrides else weights))
    values = run.to_end(schedule, values, key)
    if schedule.writes_outputs and not run.was_cut:
        if remember and run.last_call and key is None and not (overrides or schedule.early.inputs):
            remember(Replay(compiler, *run.last_call, inputs))
        return {tensor.name: values[tensor] for tensor in graph.outputs}
    return {tensor.name: run.on_device(run.read(tensor, values)) for tensor in graph.outputs}


def mark_known(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`inputs` for tracing the program whole, where no cut could fetch a fed shape."""
    return {name: Known(value) if name in program.known_inputs else value for name, value in inputs.items()}


class _Run:
    """One call. Nothing that depends on its data outlives it, except as part of an executable's key."""

    __slots__ = ("_compiler", "_stretches", "_weights", "last_call", "program", "was_cut")

    def __init__(self, compiler: Compiler, program: Program, weights: Mapping[str, Any]) -> None:
        self._compiler = compiler
        self._weights = weights
        self._stretches: set[Stretch] = set()
        self.program = program
        self.was_cut = False
        self.last_call: tuple[Any, Stretch, Stop, list[Any]] | None = None

    def to_end(self, schedule: Schedule, values: dict[Tensor, Any], key: Any) -> dict[Tensor, Any]:
        position, end, needs_steps = 0, len(schedule.nodes), False
        answers: Answers = {}
        while position < end:
            if position:
                values = {t: value for t, value in values.items() if schedule.last_read.get(t, -1) >= position}
            if needs_steps or schedule.nodes[position] in schedule.untraced:
                self._on_host(schedule, schedule.nodes[position], values, key)
                position, needs_steps = position + 1, False
                continue
            self._stretches.add(stretch := schedule.stretch(position))
            self._compiler.executables.reserve(_CALLS_KEPT * len(self._stretches))
            arguments = [values[tensor] for tensor in stretch.reads]
            weights = [self._weights[tensor.name] for tensor in stretch.weights]
            executable = self._compiler.executable(
                (stretch, *map(_type_of, arguments), signature(answers) if answers else None),
                functools.partial(trace_piece, self.program, self._compiler.target, stretch),
                (weights, arguments, key, answers),
            )
            stop, results, questions, table = self._compiler.run(executable, weights, arguments, key, answers)
            self.last_call = executable, stretch, stop, weights
            if table is not None:
                Verdicts(table, stop.messages).raise_if_failed()
            values.update(zip(stop.written, results))
            position, needs_steps = stop.position, stop.needs_steps
            if position < end:
                self.was_cut = True
                values.update((tensor, Known(values[tensor])) for tensor in stop.fetched)
                answers = {at: each for at, each in answers.items() if at >= position and at not in stop.restarted}
                answers |= {at: (*answers.get(at, ()), (Known(size), kept)) for at, (size, kept) in questions.items()}
        return values

    def read(self, tensor: Tensor, values: Mapping[Tensor, Any]) -> Any:
        if tensor in values:
            return unwrap(values[tensor])
        return self.program.compiled_in[tensor] if tensor in self.program.compiled_in else self._weights[tensor.name]

    def on_device(self, value: Any) -> Any:
        """An output that shares no memory with the caller's inputs or the model's strings."""
        if isinstance(value, list):
            return [self.on_device(item) for item in value]
        if not isinstance(value, (np.ndarray, np.generic, jax.Array)):
            return value
        if value.dtype == object:
            return value.copy()
        with jax.enable_x64(True):
            return jax.device_put(np.array(value) if is_known(value) else value, self._compiler.device)

    def _on_host(self, schedule: Schedule, node: Node, values: dict[Tensor, Any], key: Any) -> None:
        self.was_cut = True
        operands = {tensor: self.read(tensor, values) for tensor in node.inputs if tensor.name}
        if node in schedule.host and not node.graphs:
            results = self.program.host_function(node)([operands.get(tensor) for tensor in node.inputs])
            values.update(zip(node.outputs, results))
            return
        with tracing(Trace(self._compiler.target, key)):
            self.program.interpreter.step(
                node, operands, lambda g: _CompiledBody(self, schedule.inner(node, g), values)
            )
        values.update((tensor, operands[tensor]) for tensor in node.outputs)


class _CompiledBody(Body):
    """A subgraph that runs as executables of its own."""

    is_traceable = False

    def __init__(self, run: _Run, schedule: Schedule, outer: Mapping[Tensor, Any]) -> None:
        captured = {tensor: outer[tensor] for tensor in schedule.last_read if tensor in outer}
        super().__init__(run.program.interpreter, schedule.graph, captured)
        self._owner = run
        self._schedule = schedule

    def _run(self, inputs: dict[Tensor, Any]) -> list[Any]:
        values = self._owner.to_end(self._schedule, {**self.outer, **inputs}, current().key)
        return [self._owner.read(tensor, values) for tensor in self.graph.outputs]


def _type_of(value: Any) -> Hashable:
    try:
        return value.shape, value.dtype
    except AttributeError:
        return tuple(map(_type_of, value)) if isinstance(value, list) else value  # None, or Known
