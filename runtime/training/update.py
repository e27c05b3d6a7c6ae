"""The state of a run, and the pure function that advances it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ...lowering.kernels.cpu.one_pass import in_one_pass
from ...lowering.tracing.context import Array, Target
from .norms import norm_on_cpu

_INITIAL_SCALE = 2.0**15
_MAX_SCALE = 2.0**24
_STEPS_BEFORE_DOUBLING = 2000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    """All that a step changes. It is donated to the step, and so updated in place.

    Attributes:
        loss_scale: Multiplies float16 gradients so that small ones do not vanish; None at other precisions.
        good_steps: Updates since the loss scale last changed.
    """

    parameters: dict[str, Array]
    optimizer: Any
    statistics: dict[str, Array]
    loss_scale: Array = None
    good_steps: Array = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measured:
    """What a forward and backward pass give. A parameter that the loss does not depend on has no gradient here.

    Attributes:
        terms: How many the loss is the mean of.
    """

    loss: Array
    gradients: dict[str, Array]
    statistics: dict[str, Array]
    terms: Array = None


def initial_state(
    optimizer: optax.GradientTransformation, scaled: bool, parameters: dict[str, Array], statistics: dict[str, Array]
) -> State:
    with _default_types(parameters):
        state = State(parameters, optimizer.init(parameters), statistics)
    if scaled:
        state = replace(state, loss_scale=np.float32(_INITIAL_SCALE), good_steps=np.int32(0))
    # Copies, since a step may be given only buffers that nothing else refers to.
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.asarray(leaf).dtype), state)


def _default_types(parameters: dict[str, Array]) -> Any:
    """Optax computes as it does on its own, in 32 bits, unless the model is in 64."""
    return jax.enable_x64(any(value.dtype == np.float64 for value in parameters.values()))


def full_gradients(state: State, measured: Measured) -> dict[str, Array]:
    """The gradient of every parameter, without the loss scale."""
    found = measured.gradients
    if state.loss_scale is not None:
        found = {name: gradient / state.loss_scale for name, gradient in found.items()}
    return {name: found[name] if name in found else jnp.zeros_like(value) for name, value in state.parameters.items()}


def update(
    optimizer: optax.GradientTransformationExtraArgs,
    target: Target,
    has_mesh: bool,
    state: State,
    measured: Measured,
    again: Callable[[dict[str, Array]], Measured] | None = None,
) -> tuple[State, dict[str, Array], Array]:
    """The next state, the gradients, and a report: the loss, the gradient norm and any loss scale.

    Unless the loss and the norm are finite, the weights stay. `again` measures the batch at other weights.
    """
    gradients = full_gradients(state, measured)
    norm = _norm([gradients[name] for name in measured.gradients], target)
    has_loss = jnp.isfinite(measured.loss)
    is_good = has_loss & jnp.isfinite(norm)

    def slope_at(parameters: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        assert again is not None
        found = again(parameters)
        return found.loss, full_gradients(state, found)

    def advanced(old: State, gradients: dict[str, Array]) -> State:
        with _default_types(old.parameters):
            known = {"value": measured.loss, "slope_at": slope_at if again else None}
            changes, moments = optimizer.update(gradients, old.optimizer, old.parameters, **known)
            moved = optax.apply_updates(old.parameters, changes)
        parameters = old.parameters | {name: moved[name] for name in measured.gradients}
        new = replace(old, parameters=parameters, optimizer=moments, statistics=old.statistics | measured.statistics)
        return jax.tree.map(lambda value, like: jnp.asarray(value, like.dtype), new, old)

    if target.platform == "cpu":  # here a selection makes XLA copy the optimizer's state, and a branch does not
        advance = advanced if has_mesh else functools.partial(in_one_pass, advanced)
        state = jax.lax.cond(is_good, advance, lambda old, _: old, state, gradients)
    else:  # a branch would make the device wait for the host
        state = jax.tree.map(lambda new, old: jnp.where(is_good, new, old), advanced(state, gradients), state)
    state = _rescaled(state, is_good, has_loss & ~is_good)
    return state, gradients, jnp.stack([measured.loss, norm, *([] if state.loss_scale is None else [state.loss_scale])])


def _norm(gradients: list[Array], target: Target) -> Array:
    if target.platform == "cpu":
        return norm_on_cpu(gradients)
    squares: dict[tuple[int, ...], Array] = {}  # a GPU launches a kernel for each reduction, so there is one a shape
    for gradient in gradients:
        squares[gradient.shape] = squares.get(gradient.shape, 0) + jnp.square(gradient)
    return jnp.sqrt(sum(each.sum() for each in squares.values()))


def _rescaled(state: State, is_good: Array, overflowed: Array) -> State:
    if state.loss_scale is None:
        return state
    good_steps = state.good_steps + is_good.astype(np.int32)
    grows = good_steps >= _STEPS_BEFORE_DOUBLING
    factor = jnp.where(overflowed, 0.5, jnp.where(grows, 2.0, 1.0)).astype(np.float32)
    scale = jnp.clip(state.loss_scale * factor, 1 / _MAX_SCALE, _MAX_SCALE)
    return replace(state, loss_scale=scale, good_steps=jnp.where(overflowed | grows, 0, good_steps))


def blend(first: Measured, second: Measured) -> Measured:
    """The weighted mean of two batches. One whose labels are all ignored has no loss, and no weight."""
    terms = first.terms + second.terms
    share = second.terms / terms

    def either(a: Array, b: Array, both: Array) -> Array:
        return jnp.where(first.terms == 0, b, jnp.where(second.terms == 0, a, both))

    loss, gradients = jax.tree.map(
        lambda a, b: either(a, b, a + (b - a) * share.astype(a.dtype)),
        (first.loss, first.gradients),
        (second.loss, second.gradients),
    )
    statistics = jax.tree.map(lambda a, b: either(a, b, b), first.statistics, second.statistics)
    return Measured(loss, gradients, statistics, terms)
