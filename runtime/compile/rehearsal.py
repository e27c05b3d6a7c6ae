"""Compiles what a call would run on a card, from shapes alone, and runs none of it."""

import functools
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ...graph import Tensor
from ...lowering import Program
from ...lowering.tracing.context import NeedsValue
from ...lowering.tracing.pieces import trace_piece
from ...lowering.tracing.program import unwrap
from .cards import Card
from .compiler import Compiler
from .report import CompileReport

KEY = jax.ShapeDtypeStruct((2,), "uint32")


class Rehearsal:
    """The executables of one call, in their order. In each method, `beside` is what else lies on the card meanwhile."""

    def __init__(self, compiler: Compiler, card: Card) -> None:
        self.target = compiler.target
        self._compiler = compiler
        self._card = card
        self._turns: list[tuple[CompileReport, int]] = []

    def report(self) -> CompileReport:
        return CompileReport.in_turn(self._turns)

    def call(self, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = (), beside: Any = ()) -> Any:
        """The types of `function(*arguments)`, as one executable."""
        on_card = jax.sharding.make_single_device_sharding(self._card.device)
        placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_card), arguments)
        with tempfile.TemporaryDirectory() as dump:
            executable = self._compiler.compile(function, placed, donate, xla_dump_to=dump, xla_dump_hlo_as_text=True)
            report = CompileReport.of(executable, self._card, Path(dump))
        read = set(map(id, jax.tree.leaves(arguments)))
        idle = {id(leaf): leaf for leaf in jax.tree.leaves(beside) if id(leaf) not in read}
        self._turns.append((report, sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in idle.values())))
        return executable.out_info

    def in_pieces(
        self, program: Program, weights: Mapping[str, Any], feed: Mapping[str, Any], beside: Any = ()
    ) -> dict[str, Any]:
        """The types of the outputs of a program that is too long for one executable."""
        schedule, graph, position = program.schedule, program.model.graph, 0
        if program.host_nodes:
            raise NeedsValue(None, program.host_nodes[0])
        values: dict[Tensor, Any] = program.defaults | {t: feed[t.name] for t in graph.inputs if t.name in feed}
        values |= {tensor: weights[tensor.name] for tensor in program.weights}
        while position < len(schedule.nodes):
            stretch = schedule.stretch(position)
            stop, results, *_ = self.call(
                functools.partial(trace_piece, program, self.target, stretch),
                *([values[tensor] for tensor in tensors] for tensors in (stretch.weights, stretch.reads)),
                *(KEY, {}),
                beside=(beside, weights, feed, list(values.values())),
            )
            if (position := stop.position) < stretch.end:
                raise NeedsValue(None, schedule.nodes[position])
            values.update(zip(stop.written, results))
            values = {
                tensor: value for tensor, value in values.items() if schedule.last_read.get(tensor, 0) >= position
            }
        values |= program.compiled_in
        return {tensor.name: unwrap(values[tensor]) for tensor in graph.outputs}
