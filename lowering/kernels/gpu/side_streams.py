"""Lowers a stream plan to the calls that XLA runs side by side."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from ....graph import Graph, Node, Tensor
from ....graph.stream_plan import MAX_STREAMS, STREAM, Phase, phases
from ... import compat
from ...tracing.context import Array, NeedsValue, current, tracing

if TYPE_CHECKING:
    from ...tracing.interpreter import Interpreter, Values


class Streams:
    """Runs nodes of a main graph by its plan. Anywhere but on a GPU, the plan is not looked at.

    An annotation alone overlaps nothing. XLA starts the branches together only if each is annotated and has one
    result, and barriers mark the fork and the join.
    """

    def __init__(self, graph: Graph, interpreter: Interpreter) -> None:
        self._graph = graph
        self._interpreter = interpreter
        self._has_plan = any(node.metadata.get(STREAM, "0") != "0" for node in graph.nodes)

    def run(self, nodes: Sequence[Node], values: Values) -> None:
        """Adds the nodes' outputs to `values`. Of a tensor that stays inside a branch, only the type can be used."""
        if not self._has_plan or not current().target.has_streams:
            return self._interpreter.run(nodes, values)
        for phase in phases(nodes):
            self._interpreter.run(phase.before, values)
            if set(phase.lanes) <= {0} or not self._try_fork(phase, values):
                self._interpreter.run([node for lane in phase.lanes.values() for node in lane], values)

    @functools.cached_property
    def _read_counts(self) -> Counter[Tensor]:
        return Counter([*(tensor for node in self._graph.nodes for tensor in node.reads()), *self._graph.outputs])

    def _try_fork(self, phase: Phase, values: Values) -> bool:
        """False if a shape in the phase depends on data. The graph is cut there, which no branch can span."""
        read = dict.fromkeys(tensor for lane in phase.lanes.values() for node in lane for tensor in node.reads())
        operands = [tensor for tensor in read if tensor in values]
        tracers, rebuild = _split([values[tensor] for tensor in operands])
        forked = dict(zip(operands, rebuild(jax.lax.optimization_barrier(tracers))))
        try:
            branches = [_Branch(self._interpreter, lane, self._results(lane)) for lane in phase.lanes.values()]
            # To XLA, stream 0 means no annotation, so the main branch borrows a number that the phase leaves free.
            spare = min(set(range(1, MAX_STREAMS + 1)) - set(phase.lanes))
            packed = [branch.start(stream or spare, forked) for stream, branch in zip(phase.lanes, branches)]
        except NeedsValue:
            return False
        for branch, arrays in zip(branches, jax.lax.optimization_barrier(packed)):
            branch.finish(arrays, values)
        return True

    def _results(self, lane: list[Node]) -> list[Tensor]:
        inside = Counter(tensor for node in lane for tensor in node.reads())
        return [tensor for node in lane for tensor in node.outputs if self._read_counts[tensor] > inside[tensor]]


class _Branch:
    """Nodes as one call. Only its traced results leave through the call; known ones stay known."""

    def __init__(self, interpreter: Interpreter, nodes: list[Node], results: list[Tensor]) -> None:
        self._interpreter = interpreter
        self._nodes = nodes
        self._results = results
        self._inside: Values = {}

    def start(self, stream: int, operands: Values) -> list[Array]:
        outer = current()

        def run() -> list[Array]:
            values = ChainMap(self._inside, operands)
            with tracing(dataclasses.replace(outer, checks=None if outer.checks is None else [])) as trace:
                self._interpreter.run(self._nodes, values)
            self._checks = trace.checks or []
            verdicts = [(check.holds, check.found) for check in self._checks]
            tracers, self._rebuild = _split(([values[tensor] for tensor in self._results], verdicts))
            self._packing = _Packing(tracers)
            return self._packing.pack(tracers)

        return compat.on_stream(run, stream)()

    def finish(self, packed: list[Array], values: Values) -> None:
        results, verdicts = self._rebuild(self._packing.unpack(packed))
        values.update({**self._inside, **dict(zip(self._results, results))})
        if (checks := current().checks) is not None:
            checks += [dataclasses.replace(c, holds=h, found=f) for c, (h, f) in zip(self._checks, verdicts)]


class _Packing:
    """Joins arrays into as few as hold them exactly: one for each dtype, with half precision widened to float32."""

    def __init__(self, arrays: list[Array]) -> None:
        self._types = [(array.shape, array.dtype) for array in arrays]
        dtypes = {array.dtype.name for array in arrays}
        wider = {"bfloat16": "float32", "float16": "float32", "bool": "int64", "int32": "int64"}
        self._groups: dict[str, list[int]] = {}
        for index, array in enumerate(arrays):
            name = array.dtype.name
            self._groups.setdefault(wider[name] if wider.get(name) in dtypes else name, []).append(index)

    def pack(self, arrays: list[Array]) -> list[Array]:
        return [
            arrays[group[0]] if len(group) == 1 else jnp.concatenate([arrays[i].ravel().astype(dtype) for i in group])
            for dtype, group in self._groups.items()
        ]

    def unpack(self, packed: list[Array]) -> list[Array]:
        arrays = {}
        for whole, group in zip(packed, self._groups.values()):
            sizes = [math.prod(self._types[index][0]) for index in group]
            for index, part in zip(group, [whole] if len(group) == 1 else jax.lax.split(whole, sizes)):
                shape, dtype = self._types[index]
                arrays[index] = part.reshape(shape).astype(dtype)
        return [arrays[index] for index in sorted(arrays)]


def _split(tree: Any) -> tuple[list[Array], Any]:
    """The tracers in a pytree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    traced = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]

    def rebuild(arrays: Sequence[Array]) -> Any:
        replacements = dict(zip(traced, arrays))
        return jax.tree.unflatten(structure, [replacements.get(index, leaf) for index, leaf in enumerate(leaves)])

    return [leaves[index] for index in traced], rebuild
