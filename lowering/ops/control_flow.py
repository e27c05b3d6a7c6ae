"""If and Scan. Each is XLA's own control flow where its shapes allow, and otherwise calls its subgraphs run by run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array, is_traced, known
from ..tracing.interpreter import Body
from ..tracing.program import Verdicts
from ..tracing.rolling import check_same_types, inline, module_for, rolled, stack, traced_once


@lowers("If", hints=["condition"])
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if is_traced(condition):
        results = rolled(lambda: _conditional(condition, then_branch, else_branch), then_branch)
        if results is not None:
            return tuple(results)
    return tuple(inline(then_branch if known(condition).item() else else_branch))


def _conditional(condition: Array, then_branch: Body, else_branch: Body) -> list[Any]:
    first, first_types, first_checks = traced_once(then_branch, then_branch)
    second, second_types, second_checks = traced_once(else_branch, else_branch)
    check_same_types(first_types, second_types)
    results, *checks = jax.lax.cond(
        condition.reshape(()),
        lambda: (*first(), second_checks.passing()),
        lambda: _with_passing(first_checks, *second()),
    )
    for verdicts in checks:
        verdicts.report()
    return results


def _with_passing(others: Verdicts, results: Any, own: Verdicts) -> tuple[Any, Verdicts, Verdicts]:
    return results, others.passing(), own


@lowers("Scan")
def scan(
    *operands: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    count = len(operands) - num_scan_inputs
    state, inputs = list(operands[:count]), []
    for k, x in enumerate(operands[count:]):
        x = _move_axis(x, _at(scan_input_axes, k), 0, body)
        inputs.append(x[::-1] if _at(scan_input_directions, k) else x)
    if len({len(x) for x in inputs}) > 1:
        raise ValueError(f"the scanned axes have different lengths: {[len(x) for x in inputs]}")
    state, scanned = rolled(lambda: _rolled_scan(body, state, inputs), body) or _stepped_scan(body, state, inputs)
    return *state, *(
        _move_axis(y[::-1] if _at(scan_output_directions, k) else y, 0, _at(scan_output_axes, k), body)
        for k, y in enumerate(scanned)
    )


def _at(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0


def _move_axis(x: Array, source: int, destination: int, body: Body) -> Array:
    xp = module_for([x]) if body.is_traceable else np
    return xp.moveaxis(xp.asarray(x), source, destination)


def _rolled_scan(body: Body, state: list[Array], inputs: list[Array]) -> tuple[list[Array], list[Array]]:
    def iterate(index: Array, state: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = body(*state, *slices, iteration=index)
        return results[: len(state)], results[len(state) :]

    state = [jnp.asarray(value) for value in state]
    examples = [jnp.zeros(x.shape[1:], x.dtype) for x in inputs]
    step, (state_types, _), checks = traced_once(iterate, body, jnp.int64(0), state, examples)
    check_same_types(state, state_types)

    def advance(carry: Any, slices: list[Array]) -> tuple[Any, list[Array]]:
        index, state, verdicts = carry
        (state, scanned), later = step(index, state, slices)
        return (index + 1, state, verdicts.then(later)), scanned

    (_, state, verdicts), scanned = jax.lax.scan(advance, (jnp.int64(0), state, checks.passing()), inputs)
    verdicts.report()
    return state, scanned


def _stepped_scan(body: Body, state: list[Array], inputs: list[Array]) -> tuple[list[Array], list[Array]]:
    rows = []
    for index in range(len(inputs[0])):
        results = body(*state, *(x[index, ...] for x in inputs), iteration=np.int64(index))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    declared = body.graph.outputs[len(state) :]
    return state, [stack([row[k] for row in rows], tensor) for k, tensor in enumerate(declared)]
