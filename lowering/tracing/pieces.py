"""Traces a program from one cut to the next."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from ...graph import Tensor
from ...graph.errors import InputError
from .analysis import MAX_RANK
from .context import Array, Check, NeedsSteps, NeedsValue, Target, Trace, current, is_traced, tracing
from .interpreter import Values
from .program import Known, Program, Verdicts, unwrap, wrap
from .schedule import Schedule, Stretch

# By position: what the node there has asked to know so far, each with the arrays that it kept.
Answers = Mapping[int, Sequence[tuple[Known, Any]]]


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Stop:
    """Where a piece ends, and what the host must do before the next.

    Attributes:
        position: The first node that has not run.
        written: The tensors whose values the piece returns.
        fetched: The tensors to pass as `Known` from now on.
        restarted: The positions whose answers are void, since their nodes now know more and may ask less.
        needs_steps: Whether the host must drive the node at `position`.
        messages: Those of the piece's checks.
    """

    position: int
    written: Sequence[Tensor]
    fetched: Sequence[Tensor]
    restarted: Sequence[int]
    needs_steps: bool
    messages: tuple[str, ...]


def trace_piece(
    program: Program,
    target: Target,
    stretch: Stretch,
    weights: Sequence[Array],
    arguments: Sequence[Any],
    key: Array,
    answers: Answers,
) -> tuple[Stop, list[Any], dict[int, tuple[Array, Any]], Array]:
    """Returns where the piece stops, the values that it writes, new questions by position, and its checks' table."""
    schedule = stretch.schedule
    values = {**program.compiled_in, **dict(zip(stretch.weights, weights))}
    values.update(zip(stretch.reads, map(unwrap, arguments)))
    checks: list[Check] = []
    with tracing(Trace(target, key, checks, has_host=True)):
        position, need = stretch.start, None
        if target.has_streams and schedule is program.schedule and stretch.is_whole:
            position = _try_with_streams(program, values)
        while position < stretch.end and not (need := _try(program, schedule, position, values, answers)):
            position += 1
        needs: dict[int, Any] = {}
        if isinstance(need, NeedsValue):
            needs = {position: need} | _questions_of_peers(program, schedule, position, values, answers)
        fetched = _to_fetch(schedule, position, values, needs) if needs else {}
        restarted = [
            at
            for at in sorted({*answers, *needs})
            if at >= position and any(tensor in fetched for tensor in schedule.reads[schedule.nodes[at]])
        ]
        questions = {at: (need.value, need.kept) for at, need in needs.items() if at not in restarted}
        nodes = schedule.nodes[stretch.start : position]
        written = [t for node in nodes for t in node.outputs if schedule.last_read.get(t, -1) >= position]
        is_last = schedule is program.schedule and position == len(schedule.nodes)
        results = [jax.tree.map(jnp.asarray, values[t]) if is_last else wrap(values[t]) for t in written]
        verdicts = Verdicts.of(checks)
    stop = Stop(position, written, list(fetched), restarted, isinstance(need, NeedsSteps), verdicts.messages)
    return stop, results, questions, verdicts.table


def _try_with_streams(program: Program, values: Values) -> int:
    """Lowers the whole graph by its stream plan, or nothing of it if it has a cut. Returns the position reached."""
    checks, results, nodes = current().checks, dict(values), program.model.graph.nodes
    assert checks is not None
    try:
        program.streams.run(nodes, results)
    except (NeedsSteps, NeedsValue):
        checks.clear()
        return 0
    values.update(results)
    return len(nodes)


def _try(program: Program, schedule: Schedule, position: int, values: Values, answers: Answers) -> Exception | None:
    """Lowers one node, or says what it needs first."""
    trace = current()
    assert trace.checks is not None
    trace.answers = [(size.value, kept) for size, kept in answers.get(position, ())]
    count = len(trace.checks)
    try:
        program.interpreter.step(schedule.nodes[position], values)
    except NeedsSteps as need:
        del trace.checks[count:]
        return need
    except NeedsValue as need:
        return need  # its checks so far stay: they guard the value that it asks for
    return None


def _questions_of_peers(
    program: Program, schedule: Schedule, position: int, values: Values, answers: Answers
) -> dict[int, NeedsValue]:
    needs = {}
    for peer in schedule.peers(position):
        try:
            need = _try(program, schedule, peer, ChainMap({}, values), answers)
        except InputError:
            break  # it is reported when this node's turn comes
        if isinstance(need, NeedsValue):
            needs[peer] = need
    return needs


def _to_fetch(schedule: Schedule, position: int, values: Values, needs: Mapping[int, NeedsValue]) -> dict[Tensor, None]:
    """The tensors that were asked for, and the sizes that later nodes would ask for, each at the price of a cut."""
    asked = [t for at, need in needs.items() for t in schedule.reads[schedule.nodes[at]] if values[t] is need.value]
    foreseen = [
        tensor
        for tensor in schedule.size_sources(schedule.nodes[position:])
        if is_traced(values.get(tensor)) and values[tensor].size <= MAX_RANK
    ]
    return dict.fromkeys(tensor for tensor in (*asked, *foreseen) if tensor not in schedule.weights)
