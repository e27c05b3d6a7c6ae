"""The kernels that the Gradient and Recompute passes emit."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...graph import Node, Variable
from ..registry import lowers
from ..tracing.context import Array, current, tracing
from ..tracing.interpreter import Interpreter
from .sequences import MAX_TRACED_LENGTH


@lowers("suture.SumToShape", known=["shape"])
def sum_to_shape(x: Array, shape: Array) -> Array:
    padded = [1] * (x.ndim - len(shape)) + shape.tolist()
    return x.sum([axis for axis, size in enumerate(padded) if size != x.shape[axis]]).reshape(shape.tolist())


@lowers("suture.After")
def after(*operands: Array, count: int) -> tuple[Array, ...]:
    """The first `count` operands, as values that XLA cannot have before all exist."""
    return jax.lax.optimization_barrier(operands)[:count]


@lowers("suture.StraightThrough")
def straight_through(value: Array, surrogate: Array) -> Array:
    """`value`, with the slope of `surrogate`."""
    chosen = jax.custom_jvp(lambda value, _: value)
    chosen.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
    return chosen(value, surrogate)


@lowers("suture.Vjp")
def vjp(*inputs: Array, node: Node, interpreter: Interpreter, **attrs: Any) -> tuple[Array, ...]:
    """Differentiates the forward op's own rule. The inputs are its own, its captures, and each output's cotangent."""
    if (length := max((len(value) for value in inputs if isinstance(value, list)), default=0)) > MAX_TRACED_LENGTH:
        raise ValueError(f"it differentiates a sequence of {length:,} tensors; the limit is {MAX_TRACED_LENGTH:,}")
    forward, wrt = _forward_node(node), attrs["forward_wrt"]
    count = attrs.get("forward_reads", len(forward.inputs))
    reads = [*forward.inputs, *node.inputs[len(forward.inputs) : count]]
    cotangents = {output: value for output, value in zip(forward.outputs, inputs[count:]) if value is not None}

    def run(*primals: Array) -> list[Array]:
        values: dict[Any, Any] = dict(zip(reads, inputs))
        values.update((reads[position], primal) for position, primal in zip(wrt, primals))
        interpreter.step(forward, values)
        return _arrays([values[output] for output in cotangents])

    trace = current()
    with tracing(dataclasses.replace(trace, checks=None if trace.checks is None else [])):  # the forward node checks
        _, pull_back = jax.vjp(run, *_arrays([inputs[position] for position in wrt]))
        return pull_back(_arrays(list(cotangents.values())))


def _arrays(values: list[Any]) -> list[Any]:
    return jax.tree.map(jnp.asarray, values)


def _forward_node(node: Node) -> Node:
    domain, _, op = node.attrs["forward_op"].rpartition(".")
    attrs = {
        name.removeprefix("forward_"): value
        for name, value in node.attrs.items()
        if not name.startswith("forward_") or name.startswith("forward_forward_")
    }
    inputs = [Variable(tensor.name) for tensor in node.inputs[: node.attrs["forward_inputs"]]]
    outputs = [Variable(name) for name in node.attrs["forward_outputs"]]
    return Node(node.attrs.get("forward_function", op), node.name, attrs, inputs, outputs, domain)
