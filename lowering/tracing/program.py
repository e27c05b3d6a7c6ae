"""A model as a pure function of its weights and inputs."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Constant, Model, Node, Tensor, normalize, prune
from ...graph.edit import substitute
from ...graph.errors import InputError
from ...graph.gc_pause import collector_paused
from ...graph.schemas import draws
from ...graph.weights.prepared import PreparedWeight
from ...graph.weights.templates import is_large
from ..kernels.gpu.side_streams import Streams
from .analysis import TraceTimeValues, check_supported, host_nodes
from .context import Array, Check, NeedsValue, current, is_known
from .host import host_function
from .interpreter import Interpreter, Values
from .schedule import Schedule


@jax.tree_util.register_static
class Known:
    """A NumPy array that passes through `jax.jit` as part of the signature."""

    def __init__(self, value: Array) -> None:
        self.value = np.array(value)
        self._key = (self.value.dtype, self.value.shape, self.value.tobytes())
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key


def wrap(value: Any) -> Any:
    """A pytree with its NumPy arrays as `Known`."""
    return jax.tree.map(lambda leaf: Known(leaf) if is_known(leaf) else leaf, value)


def unwrap(value: Any) -> Any:
    """Undoes `wrap`, for a tensor or a sequence."""
    if isinstance(value, list):
        return [item.value if isinstance(item, Known) else item for item in value]
    return value.value if isinstance(value, Known) else value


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

    def passing(self) -> Verdicts:
        """The same checks, all holding."""
        return jax.tree.map(lambda table: jnp.ones(table.shape, table.dtype), self)

    def then(self, later: Verdicts) -> Verdicts:
        """The earlier of two runs of the same checks that has a failure."""
        return jax.tree.map(lambda own, other: jnp.where(self.all_hold(), other, own), self, later)

    def report(self) -> None:
        """Hands a subgraph's checks on to the current trace."""
        if (checks := current().checks) is not None:
            checks += [Check(self.table[row, 0], self.table[row, 1], text) for row, text in enumerate(self.messages)]


class Program:
    """A normalized model, ready to be traced.

    Args:
        variable: The names of initializers that must not be compiled in, because they are trained.

    Attributes:
        weights: The initializers that are arguments, in the order that they are passed.
        prepared: Those of them that the runtime makes out of others.
        inputs: The tensors that a call may feed. Trained weights are listed among a graph's inputs, but never fed.
        compiled_in: The initializers whose values are used while tracing.
        known_inputs: The names of inputs to pass as `Known`, which saves a cut.
        defaults: The values of those of them that may be left out.
        host_nodes: The nodes that XLA cannot express. A program that has any cannot be traced whole.
    """

    @collector_paused()
    def __init__(self, model: Model, variable: Collection[str] = ()) -> None:
        self.model = model = model.copy()
        normalize(model, to_compile=True)
        prune(model)
        check_supported(model)
        _move_large_constants_out(model)
        self.host_nodes = host_nodes(model)
        early = TraceTimeValues(model, variable)
        self.weights = [tensor for tensor in model.graph.initializers if tensor not in early.initializers]
        self.compiled_in: dict[Tensor, np.ndarray] = {
            tensor: tensor.values for tensor in model.graph.initializers if tensor in early.initializers
        }
        self.prepared = [tensor for tensor in self.weights if isinstance(tensor.weight, PreparedWeight)]
        self.inputs = [tensor for tensor in model.graph.inputs if tensor.name not in variable]
        self.known_inputs = {tensor.name for tensor in early.inputs | early.offsets}
        self.defaults = {
            tensor: Known(self.compiled_in[tensor]) for tensor in early.inputs if tensor in self.compiled_in
        }
        self.host_function = functools.cache(functools.partial(host_function, opsets=model.opsets))
        self.is_random = any(draws(node, model.graph.inputs) for node in model.graph.all_nodes())
        self.interpreter = Interpreter(model, early.nodes)
        self.streams = Streams(model.graph, self.interpreter)
        self.schedule = Schedule(model.graph, early, set(self.host_nodes), set(self.weights))

    def evaluate(self, weights: Sequence[Array], inputs: Mapping[str, Any]) -> Values:
        """Every tensor's value, in the current trace. Raises NeedsValue where the graph would have to be cut."""
        if self.host_nodes:
            raise NeedsValue(None, self.host_nodes[0])
        values: Values = {**self.compiled_in, **dict(zip(self.weights, weights))}
        values.update((t, unwrap(inputs[t.name])) for t in self.model.graph.inputs if t.name in inputs)
        self.streams.run(self.model.graph.nodes, values)
        return values

    def outputs(self, values: Values) -> dict[str, Any]:
        return {tensor.name: jax.tree.map(jnp.asarray, values[tensor]) for tensor in self.model.graph.outputs}


def mark_known(program: Program, inputs: Mapping[str, Any]) -> dict[Any, Any]:
    """`inputs` for tracing the program whole, where no cut could fetch a fed shape."""
    return {name: Known(value) if name in program.known_inputs else value for name, value in inputs.items()}


def _move_large_constants_out(model: Model) -> None:
    """Makes them initializers, and so arguments: in the executable they would slow each compile and fill each copy."""
    graphs = list(model.graph.walk())
    names = Counter(tensor.name for graph in graphs for tensor in graph.defined())
    moved: dict[Tensor, Constant] = {}
    for graph in graphs:
        for node in graph.nodes:
            if node.kind == "Constant" and _is_weight(node):
                weight = node.attrs["value"].weight
                name = node.outputs[0].name  # sibling subgraphs may each have a tensor of this name
                moved[node.outputs[0]] = Constant(name if names[name] == 1 else f"{name}#{len(moved)}", weight)
        graph.nodes = [node for node in graph.nodes if node.kind != "Constant" or node.outputs[0] not in moved]
        graph.outputs = [moved.get(tensor, tensor) for tensor in graph.outputs]
    if moved:
        model.graph.initializers += moved.values()
        substitute(model, moved)


def _is_weight(node: Node) -> bool:
    """Passes read the constants that they made themselves, and the masks: tensors with only two values."""
    value = node.attrs["value"]
    if node.proto is None or not is_large(value) or value.dtype == object:
        return False
    values = value.values
    others = values[values != values.flat[0]]
    return bool(others.size and (others != others[0]).any())
