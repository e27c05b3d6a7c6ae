"""A model as a pure function of its weights and inputs, traced whole or in pieces."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph import Model, Tensor, normalize, prune
from ..graph.errors import InputError
from ..graph.schemas import draws
from .analysis import TraceTimeValues, check_supported
from .context import Array, Check, NeedsValue, Target, Trace, current, is_known, tracing
from .interpreter import Interpreter, Values


@jax.tree_util.register_static
class Known:
    """A NumPy array that passes through `jax.jit` as part of the signature."""

    def __init__(self, value: Array) -> None:
        self.value = np.array(value)
        self._key = (self.value.dtype, self.value.shape, self.value.tobytes())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Verdicts:
    """The results of a trace's checks, packed so that one transfer fetches them."""

    table: Array
    messages: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, checks: Sequence[Check]) -> Verdicts:
        rows = [jnp.stack([jnp.int64(check.holds), jnp.int64(check.found)]) for check in checks]
        return cls(jnp.stack(rows) if rows else None, tuple(check.message for check in checks))

    def all_hold(self) -> Array:
        return True if self.table is None else self.table[..., 0].all()

    def raise_if_failed(self) -> None:
        if self.table is not None:
            for index, (holds, found) in enumerate(np.asarray(self.table).reshape(-1, 2).tolist()):
                if not holds:
                    raise InputError(self.messages[index % len(self.messages)].format(found))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Progress:
    """How far a run has come. Its pytree structure is all that decides the next piece's executable.

    Attributes:
        values: The tensors that later nodes read; once `position` is None, the outputs.
        awaited: The value that the node at `position` needs to know.
        answers: What that node has been told so far.
    """

    values: dict[str, Any] = field(default_factory=dict)
    awaited: Array = None
    position: int | None = field(default=0, metadata={"static": True})
    answers: tuple[Known, ...] = field(default=(), metadata={"static": True})

    def answered(self) -> Progress:
        return Progress(self.values, None, self.position, (*self.answers, Known(self.awaited)))


class Program:
    """A normalized model, ready to be traced.

    Args:
        variable: The names of initializers that must not be compiled in, because they are trained.

    Attributes:
        weights: The initializers that are arguments, in the order that they are passed.
        compiled_in: The initializers whose values are used while tracing.
        known_inputs: The names of inputs to pass as `Known`, which saves a cut.
    """

    def __init__(self, model: Model, variable: Collection[str] = ()) -> None:
        self.model = model = model.copy()
        normalize(model)
        prune(model)
        check_supported(model)
        early = TraceTimeValues(model, variable)
        self.weights = [tensor for tensor in model.graph.initializers if tensor not in early.initializers]
        self.compiled_in = {
            tensor: tensor.values for tensor in model.graph.initializers if tensor in early.initializers
        }
        self.known_inputs = {tensor.name for tensor in early.inputs}
        self.is_random = any(draws(node) for node in model.graph.all_nodes())
        self._interpreter = Interpreter(model, early.nodes)
        self._tensors = {tensor.name: tensor for tensor in model.graph.defined()}

    def evaluate(self, weights: Sequence[Array], inputs: Mapping[str, Any]) -> Values:
        """Every tensor's value, in the current trace. Raises NeedsValue where a shape depends on data."""
        values = self._arguments(weights, inputs)
        self._interpreter.run(self.model.graph.nodes, values)
        return values

    def outputs(self, values: Values) -> dict[str, Any]:
        return {tensor.name: jax.tree.map(jnp.asarray, values[tensor]) for tensor in self.model.graph.outputs}

    def advance(
        self, target: Target, weights: Sequence[Array], inputs: Mapping[str, Any], key: Array, progress: Progress
    ) -> tuple[Progress, Verdicts]:
        """Runs from `progress` to the end, or to the next node that needs to know a value computed from data."""
        checks: list[Check] = []
        with tracing(Trace(target, key, checks, [answer.value for answer in progress.answers])):
            return self._advance(self._arguments(weights, inputs), progress), Verdicts.of(checks)

    def _advance(self, arguments: Values, progress: Progress) -> Progress:
        assert progress.position is not None
        nodes = self.model.graph.nodes
        values = {**arguments, **self._unwrap(progress.values)}
        for position in range(progress.position, len(nodes)):
            node = nodes[position]
            before = {tensor: values[tensor] for tensor in node.reads()}
            try:
                self._interpreter.step(node, values)
            except NeedsValue as need:
                values |= before  # the node starts over, and asks its questions in the same order
                live = dict.fromkeys(
                    [*(t for later in nodes[position:] for t in later.reads()), *self.model.graph.outputs]
                )
                carried = {t.name: values[t] for t in live if t in values and values[t] is not arguments.get(t, self)}
                answers = progress.answers if position == progress.position else ()
                wrapped = jax.tree.map(lambda leaf: Known(leaf) if is_known(leaf) else leaf, carried)
                return Progress(wrapped, need.value, position, answers)
            current().answers.clear()
        return Progress(self.outputs(values), position=None)

    def _arguments(self, weights: Sequence[Array], inputs: Mapping[str, Any]) -> Values:
        return {**self.compiled_in, **dict(zip(self.weights, weights)), **self._unwrap(inputs)}

    def _unwrap(self, named: Mapping[str, Any]) -> dict[Tensor, Any]:
        def unwrap(leaf: Any) -> Any:
            return leaf.value if isinstance(leaf, Known) else leaf

        return {
            self._tensors[name]: jax.tree.map(unwrap, value, is_leaf=lambda leaf: isinstance(leaf, Known))
            for name, value in named.items()
        }
