"""The training step with no array on any device, for compiling it ahead of time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax

from ...graph.errors import OptionError, UnsupportedError
from ...graph.loading import ModelSource, load
from ...lowering import Target
from ...lowering.context import NeedsSteps, NeedsValue
from .criteria import GraphCriterion
from .network import Network
from .recipe import LossSpec, Recipe


def abstract_step(
    model: ModelSource,
    target: Target,
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    labels: jax.ShapeDtypeStruct | None = None,
    *,
    loss: LossSpec = "cross_entropy",
    optimizer: optax.GradientTransformation | None = None,
    **options: Any,
) -> tuple[Callable[..., Any], tuple[Any, ...], tuple[int, ...]]:
    """The function that `Trainer.step` compiles, its abstract arguments, and the positions of those that it donates.

    Without `labels`, they get the type that the loss expects. `options` are those of `Network`.
    """
    recipe = Recipe(Network(load(model), precision=target.precision, **options), loss, None, optimizer, target)
    if (objective := recipe.graph_objective) is None or not isinstance(recipe.criterion, GraphCriterion):
        raise OptionError("compiling ahead of time needs a built-in loss, or one that is an output of the model")
    try:
        outputs = recipe.output_types(inputs) if labels is None else {}
    except (NeedsValue, NeedsSteps):
        raise UnsupportedError("a shape depends on data, so the step cannot be compiled ahead of time") from None
    types = [
        labels or jax.ShapeDtypeStruct(term.label_shape(outputs[str(term.of)].shape), tensor.dtype)
        for term, tensor in zip(recipe.criterion.terms, objective.labels)
    ]
    program, feed = objective.tuner.select(objective.feed(inputs, types, jax.ShapeDtypeStruct((), np.float32)))
    feed = {name: value for name, value in feed.items() if name != objective.scale}
    frozen = {t.name: jax.ShapeDtypeStruct(t.shape, t.dtype) for t in program.weights if t.name not in recipe.variable}
    state, key = recipe.abstract_state(), jax.ShapeDtypeStruct((2,), np.uint32)
    spare = state.parameters if recipe.keeps_gradients else {}
    return functools.partial(recipe.step, objective, program), (state, spare, frozen, feed, key), (0, 1)
