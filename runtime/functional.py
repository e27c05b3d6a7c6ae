"""A model as a function for JAX's own transformations."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..graph.errors import UnsupportedError
from ..graph.loading import ModelSource, load
from ..graph.parameters import parameters
from ..lowering import Program
from ..lowering.context import NeedsValue, Trace, tracing
from .defaults import default_pipeline
from .devices import choose_device, target_for
from .inputs import check_inputs


def to_jax(model: ModelSource, *, precision: str = "float32") -> tuple[Callable[..., dict[str, Any]], dict[str, Any]]:
    """Returns `apply` and `params`: `apply(params, inputs)` is pure, and gives the outputs by name.

    `jax.jit`, `jax.grad` and `jax.vmap` all take it. `params` holds the model's parameters, by their names in the
    file. A model with random ops takes a PRNG key as `key=`.

    Example:
        apply, params = suture.to_jax("model.onnx")
        grads = jax.grad(lambda params: apply(params, {"x": x})["y"].sum())(params)

    A traced function cannot raise, so under `jax.jit` an index out of range gives NaN, and a shape cannot depend on
    data. Outside `jax.enable_x64`, JAX's transformations cut 64-bit arguments to 32 bits before `apply` sees them.
    """
    program = Program(default_pipeline().run(load(model)))
    target = target_for(choose_device(None), precision)
    learned = set(parameters(program.model))
    fixed = {tensor.name: tensor.values for tensor in program.weights if tensor not in learned}
    with jax.enable_x64(True):
        params = {tensor.name: jax.numpy.array(tensor.values) for tensor in program.weights if tensor in learned}

    def apply(params: Mapping[str, Any], inputs: Mapping[str, Any], *, key: Any = None) -> dict[str, Any]:
        with tracing(Trace(target, jax.random.key_data(jax.random.key(0) if key is None else key))):
            inputs = check_inputs(program.model.graph.inputs, inputs)
            weights = [jax.numpy.asarray(fixed[t.name] if t.name in fixed else params[t.name]) for t in program.weights]
            try:
                return program.outputs(program.evaluate(weights, inputs))
            except NeedsValue as need:
                raise UnsupportedError(
                    f"{need.node.label} has a shape that depends on data, which JAX cannot trace; use suture.compile"
                ) from None

    return apply, params
