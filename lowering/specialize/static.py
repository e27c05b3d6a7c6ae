"""A model with one input signature filled in: every shape static, and the shape arithmetic gone."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Builder, Constant, Model, Node, Tensor, prune, rewrite
from ...graph.edit import substitute
from ...graph.weights.templates import Absent
from ..compat.internals import pruned
from ..tracing.context import Check, NeedsValue, Target, Trace, is_known, tracing
from ..tracing.program import Program

# Larger inputs are not worth a second look on the host.
_MAX_CHECKED_SIZE = 1 << 22


@dataclass(frozen=True)
class InputChecks:
    """The checks that need neither a weight nor a random number.

    Attributes:
        table: Gives their `Verdicts.table` for a list of the `inputs`.
        are_all: Whether the model has no other check.
    """

    table: Callable[[list[Any]], Any]
    inputs: list[str]
    messages: tuple[str, ...]
    are_all: bool


@dataclass(frozen=True)
class Specialized:
    """A static model, and the trace that found its shapes. Its results are each check's verdict and finding."""

    model: Model
    trace: Any
    messages: list[str]
    input_names: list[str]

    def input_checks(self) -> InputChecks:
        count, names = len(self.messages), self.input_names
        is_cheap = [value.size <= _MAX_CHECKED_SIZE for value in self.trace.in_avals[: len(names)]]
        is_cheap += [False] * (len(self.trace.in_avals) - len(names))
        reads = (pruned(self.trace, [k // 2 == check for k in range(2 * count)])[1] for check in range(count))
        kept = [all(itertools.compress(is_cheap, is_read)) for is_read in reads]
        function, is_read = pruned(self.trace, [kept[k // 2] for k in range(2 * count)])

        def table(arrays: list[Any]) -> Any:
            return jnp.stack([jnp.int64(result) for result in function(*arrays)]).reshape(-1, 2)

        read, messages = itertools.compress(names, is_read), itertools.compress(self.messages, kept)
        return InputChecks(table, list(read), tuple(messages), all(kept))


def specialize(
    program: Program, target: Target, inputs: Mapping[str, Any], variable: Collection[str] = ()
) -> Specialized | None:
    """The program's model for inputs of these shapes, or None if some shape also depends on their values.

    What was compiled in becomes Constant nodes. The initializers that remain are arguments, and have no values.
    """
    found: dict[str, Any] = {}
    checks: list[Check] = []

    def record(arrays: list[Any], weights: list[Any], key: Any) -> list[Any]:
        with tracing(Trace(target, key, checks)):
            for tensor, value in program.evaluate(weights, dict(zip(inputs, arrays))).items():
                if is_known(value) or isinstance(value, jax.Array):
                    found[tensor.name] = value if is_known(value) else _abstract(value)
        return [result for check in checks for result in (check.holds, check.found)]

    try:
        with jax.enable_x64(True):
            weights, key = [_abstract(tensor) for tensor in program.weights], _abstract(np.zeros(2, np.uint32))
            trace = jax.make_jaxpr(record)([*map(_abstract, inputs.values())], weights, key)
    except NeedsValue:
        return None
    model = program.model.copy()
    # As inputs, the variable weights outlive pruning even where only their shape was read.
    model.graph.inputs = [*model.required_inputs, *(t for t in model.graph.initializers if t.name in variable)]
    _fill_in(model, found)
    for tensor in model.graph.initializers:
        tensor.weight = Absent(tensor.dtype, tensor.weight.shape)
    return Specialized(model, trace, [check.message for check in checks], list(inputs))


def _fill_in(model: Model, found: Mapping[str, Any]) -> None:
    graph = model.graph
    for tensor in graph.defined():
        if tensor.name in found and not isinstance(tensor, Constant):
            tensor.dtype, tensor.dims = found[tensor.name].dtype, found[tensor.name].shape
            tensor.shape, tensor.proto = tensor.dims, None
    b = Builder(model)
    substitute(model, {t: b.constant(found[t.name]) for t in graph.initializers if is_known(found.get(t.name))})
    main = set(graph.nodes)
    graph.nodes[:0] = b.nodes

    def fold(b: Builder, node: Node) -> list[Tensor] | None:
        if node not in main or node.kind == "Constant" or not all(is_known(found.get(t.name)) for t in node.outputs):
            return None
        return [b.constant(found[tensor.name]) for tensor in node.outputs]

    rewrite(model, fold)
    prune(model)


def _abstract(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
