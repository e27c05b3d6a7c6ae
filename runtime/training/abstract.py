"""The training step with no array on any device, for compiling it ahead of time."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax

from ...graph.errors import OptionError, UnsupportedError
from ...graph.io.loading import ModelSource, load
from ...lowering.tracing.context import NeedsSteps, NeedsValue
from ..compile.rehearsal import KEY, Rehearsal
from .criteria import GraphCriterion
from .network import Network
from .recipe import LossSpec, Recipe


def rehearse_step(
    rehearsal: Rehearsal,
    model: ModelSource,
    inputs: Mapping[str, jax.ShapeDtypeStruct],
    labels: jax.ShapeDtypeStruct | None = None,
    *,
    loss: LossSpec = "cross_entropy",
    optimizer: optax.GradientTransformation | None = None,
    **options: Any,
) -> None:
    """Compiles what `Trainer.step` would.

    Without `labels`, they get the type that the loss expects. `options` are those of `Network`.
    """
    target = rehearsal.target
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
    frozen = {t.name: jax.ShapeDtypeStruct(t.shape, t.dtype) for t in program.weights if t.name not in recipe.variable}
    state = recipe.abstract_state()
    if program.schedule.is_too_long:
        weights = {**frozen, **state.statistics, **state.parameters}
        measured = objective.measured(rehearsal.in_pieces(program, weights, feed, beside=state))
        rest = replace(measured, gradients={})
        rehearsal.call(recipe.apply, state, measured.gradients, rest, donate=(0, 1), beside=(frozen, feed))
    else:
        feed = {name: value for name, value in feed.items() if name != objective.scale}
        spare = state.parameters if recipe.keeps_gradients else {}
        rehearsal.call(
            functools.partial(recipe.step, objective, program), state, spare, frozen, feed, KEY, donate=(0, 1)
        )
