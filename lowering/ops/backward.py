"""The kernels that the Gradient pass emits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ...graph import Node, Variable
from ..context import Array, current, tracing
from ..interpreter import Interpreter
from ..registry import lowers


@lowers("suture.SumToShape", known=["shape"])
def sum_to_shape(x: Array, shape: Array) -> Array:
    padded = [1] * (x.ndim - len(shape)) + shape.tolist()
    return x.sum([axis for axis, size in enumerate(padded) if size != x.shape[axis]]).reshape(shape.tolist())


@lowers("suture.Vjp")
def vjp(*operands: Array, node: Node, interpreter: Interpreter, **attrs: Any) -> tuple[Array, ...]:
    """Differentiates the forward op's own rule. The operands are its inputs, then a cotangent for each output."""
    count, wrt = attrs["forward_inputs"], attrs["wrt"]
    domain, _, op = attrs["forward_op"].rpartition(".")
    forward = Node(
        op,
        node.name,
        {name: value for name, value in node.attrs.items() if not name.startswith("forward_") and name != "wrt"},
        [Variable(tensor.name) for tensor in node.inputs[:count]],
        [Variable(name) for name in attrs["forward_outputs"]],
        domain,
    )
    cotangents = {output: value for output, value in zip(forward.outputs, operands[count:]) if value is not None}

    def run(*primals: Array) -> list[Array]:
        values: dict[Any, Any] = dict(zip(forward.inputs, operands))
        values.update((forward.inputs[position], primal) for position, primal in zip(wrt, primals))
        interpreter.step(forward, values)
        return [values[output] for output in cotangents]

    trace = current()
    with tracing(dataclasses.replace(trace, checks=None if trace.checks is None else [])):  # the forward node checks
        _, pull_back = jax.vjp(run, *(jnp.asarray(operands[position]) for position in wrt))
        return pull_back([jnp.asarray(value) for value in cotangents.values()])
