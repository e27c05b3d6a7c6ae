"""A model with one input signature filled in: every shape static, and the shape arithmetic gone."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from ...graph import Builder, Constant, Model, Node, Tensor, prune, rewrite
from ...graph.edit import substitute
from ...graph.weights.templates import Absent
from ..tracing.context import NeedsValue, Target, Trace, is_known, tracing
from ..tracing.program import Program


def specialize(
    program: Program, target: Target, inputs: Mapping[str, Any], variable: Collection[str] = ()
) -> Model | None:
    """The program's model for inputs of these shapes, or None if some shape also depends on their values.

    What was compiled in becomes Constant nodes. The initializers that remain are arguments, and have no values.
    """
    found: dict[str, Any] = {}

    def record(weights: list[Any], inputs: dict[str, Any], key: Any) -> None:
        with tracing(Trace(target, key)):
            for tensor, value in program.evaluate(weights, inputs).items():
                if is_known(value) or isinstance(value, jax.Array):
                    found[tensor.name] = value if is_known(value) else _abstract(value)

    try:
        with jax.enable_x64(True):
            weights, key = [_abstract(tensor) for tensor in program.weights], _abstract(np.zeros(2, np.uint32))
            jax.eval_shape(record, weights, jax.tree.map(_abstract, dict(inputs)), key)
    except NeedsValue:
        return None
    model = program.model.copy()
    # As inputs, the variable weights outlive pruning even where only their shape was read.
    model.graph.inputs = [*model.required_inputs, *(t for t in model.graph.initializers if t.name in variable)]
    _fill_in(model, found)
    for tensor in model.graph.initializers:
        tensor.weight = Absent(tensor.dtype, tensor.weight.shape)
    return model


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
