"""Runs nodes through their rules, on tracers and on the values that are known while tracing."""

import contextlib
from collections import ChainMap
from collections.abc import Collection, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph import Constant, Graph, Model, Node, Tensor, Variable
from ..graph.errors import InputError, SutureError, UnsupportedError
from ..graph.functions import instantiate, key_of, local_functions, standard_body
from .context import Array, current, is_known, known
from .registry import RULES, Rule

Values = MutableMapping[Tensor, Any]

# A larger result is left to XLA, which can fuse it. As a known value it would be a constant in the executable.
_MAX_HOST_SIZE = 1024


class Interpreter:
    """Lowers the nodes of one model.

    Args:
        on_host: Nodes whose results must be known while tracing, whatever their size or rule.
    """

    def __init__(self, model: Model, on_host: Collection[Node] = ()) -> None:
        self._opsets = model.opsets
        self._functions = local_functions(model)
        self._on_host = on_host

    def run(self, nodes: Iterable[Node], values: Values) -> None:
        for node in nodes:
            self.step(node, values)

    def step(self, node: Node, values: Values) -> None:
        """Adds the node's outputs to `values`."""
        trace = current()
        outer, trace.node = trace.node, node
        try:
            with jax.named_scope(node.name or node.op):
                results = self._lower(node, values)
        except SutureError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            found = ", ".join(_describe(values.get(tensor)) for tensor in node.inputs)
            raise InputError(f"{node.label} cannot take ({found}): {error}") from error
        finally:
            trace.node = outer
        values.update(zip(node.outputs, results))

    def _lower(self, node: Node, values: Values) -> Sequence[Any]:
        operands = [values[tensor] if tensor.name else None for tensor in node.inputs]
        rule = RULES.get(node.kind)
        if rule is None:
            return self._lower_body(node, operands)
        for position in sorted(rule.known):
            if position < len(operands) and operands[position] is not None:
                operands[position] = values[node.inputs[position]] = known(operands[position])
        attrs = {name: self._attribute(value, values) for name, value in node.attrs.items()}
        attrs |= {name: value for name, value in (("node", node), ("interpreter", self)) if name in rule.keywords}
        all_known = all(map(is_known, jax.tree.leaves(operands)))
        must_be_known = all_known and node in self._on_host
        if all_known and rule.runs_on_host:
            results = jax.tree.map(np.asarray, _as_tuple(rule.function(np, *operands, **attrs)))
            if must_be_known or all(leaf.size <= _MAX_HOST_SIZE for leaf in jax.tree.leaves(results)):
                return results
        with jax.ensure_compile_time_eval() if must_be_known else contextlib.nullcontext():
            results = _trace_rule(rule, operands, attrs)
        return jax.tree.map(np.asarray, results) if must_be_known else results

    def _lower_body(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        formals = [None if value is None else _formal(tensor, value) for tensor, value in zip(node.inputs, operands)]
        if function := self._functions.get(key_of(node)):
            body: Graph | None = instantiate(function, node.attrs, formals)
        else:
            body = standard_body(node, self._opsets, formals)
        if body is None:
            raise UnsupportedError(f"{node.label} has no lowering")
        for tensor in body.defined():
            tensor.name = f"{node.outputs[0].name}/{tensor.name}"  # names seed the random ops
        return Body(self, body, {formal: value for formal, value in zip(formals, operands) if formal})()

    def _attribute(self, value: Any, values: Values) -> Any:
        if isinstance(value, Graph):
            return Body(self, value, values)
        return value.values if isinstance(value, Constant) else value


@dataclass
class Body:
    """A subgraph as a function of its inputs. It reads what it captures from `outer`."""

    interpreter: Interpreter
    graph: Graph
    outer: Values

    def __call__(self, *inputs: Any) -> list[Any]:
        own: dict[Tensor, Any] = {tensor: tensor.values for tensor in self.graph.initializers}
        values = ChainMap(own | dict(zip(self.graph.inputs, inputs)), self.outer)
        self.interpreter.run(self.graph.nodes, values)
        return [values[tensor] for tensor in self.graph.outputs]


def _trace_rule(rule: Rule, operands: Sequence[Any], attrs: dict[str, Any]) -> tuple[Any, ...]:
    # Without the conversion a rule would compute on some operands by NumPy's type rules.
    arguments = [
        jnp.asarray(value) if is_known(value) and not rule.keeps_known(position) else value
        for position, value in enumerate(operands)
    ]
    return _as_tuple(rule.function(*([jnp] if rule.runs_on_host else []), *arguments, **attrs))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _formal(tensor: Tensor, value: Array) -> Variable:
    formal = Variable(tensor.name, getattr(value, "dtype", None))
    formal.dims = getattr(value, "shape", None)
    return formal


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
