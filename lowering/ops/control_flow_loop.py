"""Loop: a scan where the trip count can be known, a while loop where it cannot, and run by run where shapes change."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Graph, Node, Tensor
from ..registry import lowers
from ..tracing.context import Array, is_known, is_traced, known
from ..tracing.interpreter import Body
from ..tracing.program import Known, Verdicts, unwrap
from ..tracing.rolling import (
    Irregular,
    can_step,
    check_same_types,
    is_differentiated,
    module_for,
    rolled,
    stack,
    traced_once,
)

# JAX cannot differentiate a while loop. Up to this bound a scan that skips the last iterations takes its place.
_MAX_SKIPPING_SCAN = 1024
# Each item of a sequence that is cut out of a scan output adds a kernel to compile.
_MAX_UNSTACKED = 64


@lowers("Loop", hints=["trip_count", "condition"])
def loop(trip_count: Array = None, condition: Array = None, *initial: Any, body: Body) -> tuple[Any, ...]:
    limit = np.int64(np.iinfo(np.int64).max) if trip_count is None else trip_count
    going = np.True_ if condition is None else condition
    iteration = _Iteration(body, initial)
    return rolled(lambda: _rolled(iteration, limit, going), body) or _stepped(iteration, limit, going)


class _Iteration:
    """A loop's body. A carried value that it only appends to is not carried: the additions are collected instead.

    Attributes:
        start: The values that really are carried.
        appended: For the position of each other one, the axis along which it grows; None for a sequence.
    """

    def __init__(self, body: Body, initial: Sequence[Any]) -> None:
        self.body = body
        self.appended = _only_appended_to(body.graph, len(initial))
        self.start = [value for k, value in enumerate(initial) if k not in self.appended]
        self._initial = initial

    def __call__(self, index: Array, carried: list[Any]) -> tuple[Array, list[Any], list[Any]]:
        """Whether to go on, the next carried values, and the additions followed by the scan outputs."""
        number, flag = ([1] * len(tensor.shape or ()) for tensor in self.body.graph.inputs[:2])
        inputs = self._merge(carried, map(self._emptied, self.appended))
        going, *results = self.body(index.reshape(number), np.ones(flag, bool), *inputs, iteration=index)
        carried = [results[k] for k in range(len(inputs)) if k not in self.appended]
        return going, carried, [results[k] for k in self.appended] + results[len(inputs) :]

    def outputs(self, carried: list[Any], additions: list[list[Any]], scanned: list[Array]) -> tuple[Any, ...]:
        grown = []
        for (k, axis), parts in zip(self.appended.items(), additions):
            parts = [self._initial[k], *parts]
            if axis is None:
                grown.append([item for part in parts for item in part])
            else:
                grown.append(module_for(parts).concatenate(parts, axis))
        return *self._merge(carried, grown), *scanned

    def _emptied(self, position: int) -> Any:
        if (axis := self.appended[position]) is None:
            return []
        shape = list(self._initial[position].shape)
        shape[axis] = 0
        return np.zeros(shape, self._initial[position].dtype)

    def _merge(self, carried: Any, appended: Any) -> list[Any]:
        sources = iter(carried), iter(appended)
        return [next(sources[k in self.appended]) for k in range(len(self._initial))]


def _only_appended_to(graph: Graph, count: int) -> dict[int, int | None]:
    readers: dict[Tensor, list[Node | None]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.reads():
            readers[tensor].append(node)
    for tensor in graph.outputs:
        readers[tensor].append(None)
    found = {}
    for k in range(count):
        tensor, axes = graph.inputs[k + 2], set()
        while len(readers[tensor]) == 1 and (reader := readers[tensor][0]) and reader.operands[:1] == [tensor]:
            if reader.kind == "Concat" or (reader.kind == "SequenceInsert" and not any(reader.operands[2:])):
                axes.add(reader.attrs.get("axis"))
            elif reader.kind != "Identity":
                break
            tensor = reader.outputs[0]
        if tensor is graph.outputs[k + 1] and readers[tensor] == [None] and len(axes) == 1:
            found[k] = axes.pop()
    return found


def _stepped(iteration: _Iteration, limit: Array, going: Array) -> tuple[Any, ...]:
    carried, bound = iteration.start, known(limit).item()
    rows: list[list[Any]] = []
    while len(rows) < bound and known(going).item():
        going, carried, emitted = iteration(np.int64(len(rows)), carried)
        rows.append(emitted)
    count = len(iteration.appended)
    declared = iteration.body.graph.outputs[1 + count + len(carried) :]
    additions = [[row[k] for row in rows] for k in range(count)]
    return iteration.outputs(
        carried, additions, [stack([r[k] for r in rows], t) for k, t in enumerate(declared, count)]
    )


class _State(NamedTuple):
    index: Array
    going: Array
    carried: list[Any]
    verdicts: Verdicts


def _rolled(iteration: _Iteration, limit: Array, going: Array) -> tuple[Any, ...]:
    def iterate(index: Array, carried: list[Any]) -> Any:
        going, *rest = iteration(index, carried)
        return Known(going) if is_known(going) else going, *rest

    carried = jax.tree.map(jnp.asarray, iteration.start)
    step, (next_going, carried_types, emitted), checks = traced_once(iterate, iteration.body, jnp.int64(0), carried)
    check_same_types(carried, carried_types)

    def advance(state: _State, _: None = None) -> tuple[_State, list[Any]]:
        (going, carried, emitted), later = step(state.index, state.carried)
        going = unwrap(going).reshape(()) & jnp.asarray(later.all_hold())  # bad data must not make it endless
        return _State(state.index + 1, going, carried, state.verdicts.then(later)), emitted

    def is_running(state: _State) -> Array:
        return state.going & (state.index < limit.reshape(()))

    def advance_or_skip(state: _State, _: None) -> tuple[_State, None]:
        return jax.lax.cond(is_running(state), lambda state: advance(state)[0], lambda state: state, state), None

    start = _State(jnp.int64(0), jnp.asarray(going).reshape(()), carried, checks.passing())
    needs_count = bool(emitted) or is_differentiated()
    only_counts = isinstance(next_going, Known) and next_going.value.all()
    is_bounded = not is_traced(limit) and known(limit).item() <= _MAX_SKIPPING_SCAN
    count = None
    if only_counts and not is_traced(going) and (needs_count or not is_traced(limit)):
        count = max(known(limit).item(), 0) if known(going).item() else 0
    elif is_bounded and not emitted and not can_step():
        end, _ = jax.lax.scan(advance_or_skip, start, length=max(known(limit).item(), 0))
    else:
        end = jax.lax.while_loop(is_running, lambda state: advance(state)[0], start)
        if needs_count or not is_traced(end.index):
            count = known(end.index).item()
    if count is not None:
        if count > _MAX_UNSTACKED and None in iteration.appended.values() and can_step():
            raise Irregular
        end, emitted = jax.lax.scan(advance, start, length=count)
    end.verdicts.report()
    additions = [_unstacked(stacked, axis) for stacked, axis in zip(emitted, iteration.appended.values())]
    return iteration.outputs(end.carried, additions, emitted[len(additions) :])


def _unstacked(stacked: Any, axis: int | None) -> list[Any]:
    """The additions of all iterations, in order."""
    if axis is None:
        return list(zip(*(jnp.unstack(items) for items in stacked)))
    count, *shape = stacked.shape
    axis %= len(shape)
    shape[axis] *= count
    return [jnp.moveaxis(stacked, 0, axis).reshape(shape)]
