"""Runs nodes through their rules, on tracers and on the values that are known while tracing."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Constant, Graph, Model, Node, Tensor, Variable
from ...graph.errors import MISFITS, InputError, SutureError, UnsupportedError
from ...graph.normalize.functions import instantiate, key_of, local_functions, standard_body
from ...graph.schemas import draws
from ..kernels.cpu.fusion_barriers import apart_from_reductions, fusion_ends, unfused
from ..registry import RULES, TRACED_RULES, Rule
from .context import (
    Array,
    Target,
    Trace,
    check_host_size,
    check_size,
    current,
    in_iteration,
    is_known,
    is_traced,
    known,
    tracing,
)

Values = MutableMapping[Tensor, Any]

# A larger result is left to XLA, which can fuse it. As a known value it would be a constant in the executable.
_MAX_HOST_SIZE = 1024


class Interpreter:
    """Lowers the nodes of one model.

    Args:
        on_host: Nodes that are computed while tracing if all that they read is known, whatever their size or rule.
    """

    def __init__(self, model: Model, on_host: Collection[Node] = ()) -> None:
        self._opsets = model.opsets
        self._model = model
        self._functions = local_functions(model)
        self._early = on_host
        self._fusion_ends = fusion_ends(model.graph)

    def run(self, nodes: Iterable[Node], values: Values) -> None:
        for node in nodes:
            self.step(node, values)

    def step(self, node: Node, values: Values, as_function: Callable[[Graph], "Body"] | None = None) -> None:
        """Adds the node's outputs to `values`. Its subgraphs are traced too, unless `as_function` wraps them."""
        trace = current()
        outer = trace.node, trace.nesting
        trace.node, trace.nesting = node, (*trace.nesting, node)
        try:
            with jax.named_scope(node.name or node.op):
                results = self._lower(node, values, as_function)
            _check_results(node, results)
        except SutureError:
            raise
        except MISFITS as error:
            raise refusal(node, [values.get(tensor) for tensor in node.inputs], error) from error
        finally:
            trace.node, trace.nesting = outer
        if node in self._fusion_ends and trace.target.needs_fusion_barriers:
            results = [unfused(results[0], is_nested=bool(trace.nesting)), *results[1:]]
        if trace.target.has_faulty_reductions:
            results = apart_from_reductions(node, results)
        values.update(zip(node.outputs, results))

    def _lower(self, node: Node, values: Values, as_function: Callable[[Graph], "Body"] | None) -> Sequence[Any]:
        operands = [values[tensor] if tensor.name else None for tensor in node.inputs]
        rule = _rule_for(node, operands)

        def apply(must_be_known: bool) -> Sequence[Any]:
            if rule is None:
                return self.lower_body(node, operands)
            attrs = self._attributes(node, rule, as_function or (lambda graph: Body(self, graph, values)))
            return _apply(rule, operands, attrs, must_be_known)

        if node in self._early and as_function is None and _are_known([values[tensor] for tensor in node.reads()]):
            with contextlib.suppress(MemoryError), jax.ensure_compile_time_eval():
                results = apply(True)
                check_host_size(np, sum(map(np.size, jax.tree.leaves(results))))
                return jax.tree.map(np.asarray, results)
        return apply(False)

    def host_function(self, node: Node) -> Callable[..., Any]:
        """The node as a function of NumPy arrays, for a caller that runs it often and has entered `on_host`."""
        rule = RULES.get(node.kind)
        if rule is not None and rule.runs_on_host:
            return functools.partial(rule.function, np, **self._attributes(node, rule, lambda g: Body(self, g, {})))

        def traced(*operands: Any) -> tuple[Any, ...]:
            values = dict(zip(node.inputs, operands))
            with tracing(Trace(Target())), jax.ensure_compile_time_eval():
                return tuple(self._lower(node, values, None))

        return traced

    def lower_body(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        """The node's outputs, by the function that defines it."""
        if len(self._functions) < len(self._model.functions):  # padding adds some while it traces
            self._functions = local_functions(self._model)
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

    def _attributes(self, node: Node, rule: Rule, as_function: Callable[[Graph], "Body"]) -> dict[str, Any]:
        extras = {"node": node, "interpreter": self, "opset": self._opsets.get(node.domain, 1)}
        attrs = {name: value for name, value in extras.items() if name in rule.keywords}
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                value = as_function(value)
            attrs[name] = value.values if isinstance(value, Constant) else value
        return attrs


class Body:
    """A subgraph as a function of its inputs. It reads what it captures from `outer`."""

    is_traceable = True

    def __init__(self, interpreter: Interpreter, graph: Graph, outer: Values) -> None:
        self.interpreter = interpreter
        self.graph = graph
        self.outer = outer
        self._draws = any(map(draws, graph.all_nodes()))

    def __call__(self, *inputs: Any, iteration: Array = None) -> list[Any]:
        """The outputs. A loop passes `iteration`, an integer scalar, for the random ops."""
        with in_iteration(iteration) if self._draws and iteration is not None else contextlib.nullcontext():
            return self._run(dict(zip(self.graph.inputs, inputs)))

    def _run(self, inputs: dict[Tensor, Any]) -> list[Any]:
        values = ChainMap({tensor: tensor.values for tensor in self.graph.initializers} | inputs, self.outer)
        self.interpreter.run(self.graph.nodes, values)
        return [values[tensor] for tensor in self.graph.outputs]


def refusal(node: Node, operands: Sequence[Any], error: Exception) -> InputError:
    return InputError(f"{node.label} cannot take ({', '.join(map(_describe, operands))}): {error}")


def _check_results(node: Node, results: Sequence[Any]) -> None:
    if missing := [tensor.name for tensor in node.outputs[len(results) :] if tensor.name]:
        raise ValueError(f"in this form it has no output for {missing[0]!r}")
    for result in results:
        check_size(getattr(result, "shape", ()))


def _rule_for(node: Node, operands: Sequence[Any]) -> Rule | None:
    if node.kind in TRACED_RULES:
        position, rule = TRACED_RULES[node.kind]
        if position < len(operands) and is_traced(operands[position]):
            return rule
    general = RULES.get(node.kind)
    if general is None or not general.cases or (general.runs_on_host and _are_known(operands)):
        return general
    return general.chosen(operands, {k: v.values if isinstance(v, Constant) else v for k, v in node.attrs.items()})


def _apply(rule: Rule, operands: Sequence[Any], attrs: dict[str, Any], must_be_known: bool) -> tuple[Any, ...]:
    operands = [
        known(value) if position in rule.known and value is not None else value
        for position, value in enumerate(operands)
    ]
    if rule.runs_on_host and _are_known(operands):
        try:
            results = jax.tree.map(np.asarray, _as_tuple(rule.function(np, *operands, **attrs)))
            if must_be_known or all(leaf.size <= _MAX_HOST_SIZE for leaf in jax.tree.leaves(results)):
                return results
        except MemoryError:
            if must_be_known:
                raise
    if not any(isinstance(value, Body) for value in attrs.values()):
        # Without the conversion a rule would compute on some operands by NumPy's type rules.
        operands = [
            jnp.asarray(value) if is_known(value) and not rule.keeps_known(position) else value
            for position, value in enumerate(operands)
        ]
    return _as_tuple(rule.function(*([jnp] if rule.runs_on_host else []), *operands, **attrs))


def _are_known(values: Sequence[Any]) -> bool:
    return all(map(is_known, jax.tree.leaves(values)))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _formal(tensor: Tensor, value: Array) -> Variable:
    formal = Variable(tensor.name, getattr(value, "dtype", None))
    formal.dims = getattr(value, "shape", None)
    return formal


def _describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
