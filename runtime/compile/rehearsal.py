"""Compiles what a call would run, from shapes alone, and runs none of it."""

import contextlib
import math
import tempfile
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ...graph import Node
from ...graph.errors import UnsupportedError
from ...graph.weights.handles import Weight
from ...lowering.tracing.program import Verdicts
from ..dispatch.call import Arrays, Call
from ..dispatch.executor import Executor
from ..weights.prepared import Arguments
from .cards import Card
from .report import CompileReport


class _Absent(jax.ShapeDtypeStruct):
    """An array that would be on the device. Unlike its base class, it can be referred to weakly."""


class Rehearsal(Executor):
    """An executor whose arrays are only types. What it compiles, the `real` one finds ready."""

    def __init__(self, real: Executor) -> None:
        super().__init__(real.compiler, real.placement)
        self.runs_ahead = False
        self._live: weakref.WeakValueDictionary[int, _Absent] = weakref.WeakValueDictionary()

    def absent(self, values: Any, shardings: Any = None) -> Any:
        """A pytree with its arrays as types."""

        def leaf(value: Any, sharding: Any = None) -> _Absent:
            if not isinstance(value, _Absent):
                value = _Absent(value.shape, value.dtype, sharding=sharding or self.placement.of())
                self._live[id(value)] = value
            return value

        return jax.tree.map(leaf, values, *([] if shardings is None else [shardings]))

    def hold(self, weights: Mapping[str, Weight], earlier: Arguments | None = None) -> Arguments:
        return Arguments(
            _AbsentWeights(weights, self.absent(dict(weights), {n: self.placement.of(n) for n in weights}))
        )

    def stage(self, call: Call) -> tuple[Arrays, bool]:
        fed = {name: value for name, value in call.feed.items() if name not in call.program.known_inputs}
        for name in call.feed.keys() - fed.keys():
            if isinstance(call.feed[name], jax.ShapeDtypeStruct):
                raise UnsupportedError(f"the value of {name!r} decides a shape, so give an example of that input")
        return {**call.feed, **self.absent(fed, jax.tree.map(self.placement.of_batch, fed))}, True

    def run(self, call: Call, *arguments: Any, **options: Any) -> dict[str, Any]:
        return super().run(Call(call.program, call.feed), *arguments, **options)

    def launch(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        return self.absent(self._compile(key, function, self.absent(arguments), donate).out_info)

    def chore(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        with jax.enable_x64(True):
            return self.absent(jax.eval_shape(function, *arguments))

    def review(self, verdicts: Verdicts) -> None:
        """There is nothing to read."""

    def needs_values(self, node: Node) -> None:
        raise UnsupportedError(
            f"{node.label} needs the host or the values of the inputs, so the model is not one executable"
        )

    def _compile(self, key: Hashable, function: Any, arguments: Any, donate: Sequence[int]) -> jax.stages.Compiled:
        return self.compiler.executables.get(key, self.compiler.compile, function, arguments, donate)


class Survey(Rehearsal):
    """A rehearsal for a card that need not be there, which notes what each executable would take."""

    def __init__(self, real: Executor, card: Card) -> None:
        super().__init__(real)
        self._card = card
        self._turns: list[tuple[CompileReport, int]] = []

    def report(self) -> CompileReport:
        return CompileReport.in_turn(self._turns)

    def _compile(self, key: Hashable, function: Any, arguments: Any, donate: Sequence[int]) -> jax.stages.Compiled:
        with tempfile.TemporaryDirectory() as dump:
            executable = self.compiler.compile(function, arguments, donate, xla_dump_to=dump, xla_dump_hlo_as_text=True)
            report = CompileReport.of(executable, self._card, Path(dump))
        read = set(map(id, jax.tree.leaves(arguments)))
        idle = [array for key, array in self._live.items() if key not in read]
        self._turns.append((report, sum(math.prod(array.shape) * array.dtype.itemsize for array in idle)))
        return executable


class _AbsentWeights:
    def __init__(self, handles: Mapping[str, Weight], arrays: dict[str, Any]) -> None:
        self.handles, self.arrays = handles, arrays

    def in_use(self) -> contextlib.AbstractContextManager[dict[str, Any]]:
        return contextlib.nullcontext(self.arrays)
