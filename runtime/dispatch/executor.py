"""Runs calls: compiled pieces, and between them whatever only the host can do."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Node, Tensor, dtypes
from ...graph.errors import InputError
from ...graph.weights.handles import Weight
from ...lowering import Program
from ...lowering.tracing.context import Trace, current, is_known, tracing
from ...lowering.tracing.interpreter import Body
from ...lowering.tracing.pieces import Answers, Stop, trace_piece
from ...lowering.tracing.program import Known, Verdicts, unwrap
from ...lowering.tracing.schedule import Schedule
from ..compile.compiler import Compiler, signature
from ..devices import put, raise_if_out_of_memory
from ..platforms import platform_named
from ..sharding import Placement
from ..weights.prepared import Arguments
from .call import Arrays, Call
from .checks import InFlightOfThread

# The cache holds the pieces of this many calls, such as a step's and an evaluation's, or each would evict the next's.
_CALLS_KEPT = 4


class Executor:
    """Launches executables on one placement of devices. Every call of a session or a trainer goes through one.

    Attributes:
        runs_ahead: Whether a launch returns before it ends.
    """

    def __init__(self, compiler: Compiler, placement: Placement | None = None) -> None:
        self.compiler = compiler
        self.placement = placement or Placement(compiler.device)
        self.runs_ahead = platform_named(compiler.device.platform).runs_ahead
        self._chores = Compiler(compiler.device, compiler.target, borrows=False)
        self._in_flight = InFlightOfThread()
        self._numbers = itertools.count(1)

    def hold(self, weights: Mapping[str, Weight], earlier: Arguments | None = None) -> Arguments:
        """Weights that never change, on the devices."""
        return Arguments(self.placement.weights(weights, earlier and earlier.stored))

    def launch(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        """`function(*arguments)` as one executable. `key` must tell the function and its argument types apart."""
        return self.compiler.call(key, function, *arguments, donate=donate)

    def chore(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        """Like `launch`, for small jobs on arrays of our own. It is not counted or dumped, and is never waited for."""
        return self._chores.call(key, function, *arguments, donate=donate)

    def stage(self, call: Call) -> tuple[Arrays, bool]:
        """Checks a call on the host. Returns what to launch it with, and whether no check is left for the device."""
        is_checked = call.checks is not None and call.checks()
        return self.placement.batch(call.feed, call.program.known_inputs, copy=self.runs_ahead), is_checked

    def run(
        self,
        call: Call,
        weights: Arguments,
        key: Any = None,
        changing: Arrays | None = None,
        on_host: bool = False,
        may_fail_late: bool = False,
    ) -> dict[str, Any]:
        """The call's outputs, from one executable unless a shape depends on data or a node needs the host.

        Args:
            changing: Further weights, such as those being trained.
            on_host: Leaves as NumPy arrays the outputs that have been on the host anyway.
            may_fail_late: Lets a failure that only the device can find make the outputs NaN, and be raised later.
        """
        try:
            feed, is_checked = self.stage(call)
            with weights.stored.in_use() as stored:
                if (whole := weights.last_run) and whole.program is call.program and whole.stored is stored:
                    outputs, verdicts = whole.again(self, feed, key)
                else:
                    arrays = weights.read_by(call.program, stored)
                    run = _Run(self, call.program, {**arrays, **changing} if changing else arrays)
                    outputs, verdicts = run.outputs(feed, key), run.verdicts
                    if call.is_static and run.only_launch and not changing:
                        weights.last_run = _Whole(call.program, stored, *run.only_launch)
            verdicts = None if is_checked else verdicts
            if verdicts and not (may_fail_late and self.runs_ahead and all(map(_can_be_nan, outputs.values()))):
                self.review(verdicts)
                verdicts = None
        except InputError:
            if call.unpadded is None:
                raise
            return self.run(call.unpadded(), weights, key, changing, on_host)
        if self.runs_ahead:
            self._run_ahead(outputs, verdicts)
        if call.crop is not None:
            call.crop(outputs, on_host)
        return outputs

    def review(self, verdicts: Verdicts) -> None:
        if self.runs_ahead:
            self.wait_for(verdicts.table)
        verdicts.raise_if_failed()

    def wait_for(self, arrays: Any) -> None:
        """Call it before reading a result: a GPU may report a failure only then, once the host has made room for it."""
        try:
            jax.block_until_ready(arrays)
        except jax.errors.JaxRuntimeError as error:
            raise_if_out_of_memory(error, self.compiler.device)
            raise

    def wait(self) -> None:
        """Waits for this thread's last call, and raises if it has failed."""
        self._in_flight.follow_with(None)

    def needs_values(self, node: Node) -> None:
        """Called where a call cannot go on without reading what it has computed."""

    def _run_ahead(self, outputs: dict[str, Any], verdicts: Verdicts | None) -> None:
        if verdicts is not None:
            outputs.update(self.chore(signature(outputs, verdicts), _spoiled, outputs, verdicts))
        # An output that the caller has dropped is not waited for. XLA bounds its own queue too.
        first = next((weakref.ref(x) for x in outputs.values() if isinstance(x, jax.Array)), lambda: None)
        self._in_flight.follow_with(functools.partial(self._review_late, next(self._numbers), first, verdicts), outputs)

    def _review_late(self, number: int, output: Callable[[], Any], verdicts: Verdicts | None) -> None:
        if (array := output()) is not None and not array.is_deleted():
            self.wait_for(array)
        try:
            if verdicts is not None:
                self.review(verdicts)
        except InputError as error:
            raise InputError(f"call {number}, which had already returned, failed and gave NaN: {error}") from None


def _can_be_nan(value: Any) -> bool:
    return dtypes.is_float(getattr(value, "dtype", None))


def _spoiled(outputs: dict[str, Any], verdicts: Verdicts) -> dict[str, Any]:
    return {name: jnp.where(verdicts.all_hold(), value, jnp.nan) for name, value in outputs.items()}


class _Whole:
    """A static program that is one executable, with its weights listed. It halves the cost of a small call."""

    def __init__(self, program: Program, stored: Any, stop: Stop, launch: tuple[Any, ...]) -> None:
        self.program, self.stored, self._launch = program, stored, launch
        self._inputs = [tensor.name for tensor in program.schedule.stretch(0).reads]
        positions = {tensor: position for position, tensor in enumerate(stop.written)}
        self._outputs = [(tensor.name, positions[tensor]) for tensor in program.model.graph.outputs]

    def again(self, executor: Executor, feed: Arrays, key: Any) -> tuple[dict[str, Any], Verdicts | None]:
        stop, results, _, table = executor.launch(*self._launch, [*map(feed.__getitem__, self._inputs)], key, {})
        outputs = {name: results[position] for name, position in self._outputs}
        return outputs, None if table is None else Verdicts(table, stop.messages)


class _Run:
    """One call. Nothing that depends on its data outlives it, except as part of an executable's key.

    Attributes:
        verdicts: The checks of its last piece, which nobody has read.
        only_launch: If one piece wrote every output: where it stopped, and its key, function and weights.
    """

    __slots__ = ("_executor", "_pieces", "_weights", "only_launch", "program", "verdicts")

    def __init__(self, executor: Executor, program: Program, weights: Arrays) -> None:
        self._executor, self.program, self._weights = executor, program, weights
        self._pieces: set[Any] = set()
        self.verdicts: Verdicts | None = None
        self.only_launch: tuple[Stop, tuple[Any, ...]] | None = None

    def outputs(self, feed: Arrays, key: Any) -> dict[str, Any]:
        program = self.program
        schedule, graph, values = program.schedule, program.model.graph, {**program.defaults}
        for tensor in program.inputs:
            if (name := tensor.name) not in feed:
                continue
            if tensor in schedule.weights:
                self._weights = {**self._weights, name: feed[name]}
            else:
                values[tensor] = Known(feed[name]) if tensor in schedule.early.inputs else feed[name]
        values = self.to_end(schedule, values, key)
        if schedule.writes_outputs and not self._pieces:
            return {tensor.name: values[tensor] for tensor in graph.outputs}
        return {tensor.name: self._on_device(self.read(tensor, values)) for tensor in graph.outputs}

    def to_end(self, schedule: Schedule, values: dict[Tensor, Any], key: Any) -> dict[Tensor, Any]:
        position, end, needs_steps, executor = 0, len(schedule.nodes), False, self._executor
        answers: Answers = {}
        while position < end:
            if position:
                values = {t: value for t, value in values.items() if schedule.last_read.get(t, -1) >= position}
            if needs_steps or schedule.nodes[position] in schedule.untraced:
                self._on_host(schedule, schedule.nodes[position], values, key)
                position, needs_steps = position + 1, False
                continue
            stretch = schedule.stretch(position)
            arguments = [values[tensor] for tensor in stretch.reads]
            launch = (
                (stretch, *map(_type_of, arguments), signature(answers) if answers else None),
                functools.partial(trace_piece, self.program, executor.compiler.target, stretch),
                [self._weights[tensor.name] for tensor in stretch.weights],
            )
            stop, results, questions, table = executor.launch(*launch, arguments, key, answers)
            values.update(zip(stop.written, results))
            position, needs_steps = stop.position, stop.needs_steps
            verdicts = None if table is None else Verdicts(table, stop.messages)
            if position == end and schedule is self.program.schedule and not self._pieces:
                self.verdicts, self.only_launch = verdicts, (stop, launch) if schedule.writes_outputs else None
                break
            self._pieces.add(stretch)
            executor.compiler.executables.reserve(_CALLS_KEPT * len(self._pieces))
            if verdicts is not None:
                executor.review(verdicts)
            if position < stretch.end:
                executor.needs_values(schedule.nodes[position])
            values.update((tensor, Known(values[tensor])) for tensor in stop.fetched)
            answers = {at: each for at, each in answers.items() if at >= position and at not in stop.restarted}
            answers |= {at: (*answers.get(at, ()), (Known(size), kept)) for at, (size, kept) in questions.items()}
        return values

    def read(self, tensor: Tensor, values: Mapping[Tensor, Any]) -> Any:
        if tensor in values:
            return unwrap(values[tensor])
        return self.program.compiled_in[tensor] if tensor in self.program.compiled_in else self._weights[tensor.name]

    def _on_device(self, value: Any) -> Any:
        """An output that shares no memory with the caller's inputs or the model's strings."""
        if isinstance(value, list):
            return [self._on_device(item) for item in value]
        if not isinstance(value, (np.ndarray, np.generic, jax.Array)):
            return value
        if value.dtype == object:
            return value.copy()
        return put(np.array(value) if is_known(value) else value, self._executor.compiler.device)

    def _on_host(self, schedule: Schedule, node: Node, values: dict[Tensor, Any], key: Any) -> None:
        self._executor.needs_values(node)
        self._pieces.add(None)
        operands = {tensor: self.read(tensor, values) for tensor in node.inputs if tensor.name}
        if node in schedule.host and not node.graphs:
            results = self.program.host_function(node)([operands.get(tensor) for tensor in node.inputs])
            values.update(zip(node.outputs, results))
            return
        with tracing(Trace(self._executor.compiler.target, key)):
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
