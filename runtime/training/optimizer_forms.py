"""One way to call all of Optax's optimizers, and the weights that each wants evaluated.

Most move the weights towards the result. Schedule-free ones, Lookahead and SAM take their gradients at another point,
and keep the result, or what it follows from, in their state.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ...graph.errors import OptionError
from ...lowering.tracing.context import Array

Weights = dict[str, Array]
# The batch's loss and gradients at some weights.
Slope = Callable[[Weights], tuple[Array, Weights]]


class LookaheadState(NamedTuple):
    """Optax leaves Lookahead's slow weights to the caller. The fast ones are the trainer's parameters."""

    slow: Weights
    inner: Any


# The field in which each kind of state keeps weights of its own.
_OWN_WEIGHTS = {LookaheadState: "slow", optax.contrib.ScheduleFreeState: "z", optax.contrib.SAMState: "cache"}


def uniform(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer` over a dict of weights, with an `update` that takes the loss as `value`, and `slope_at`."""
    if not all(hasattr(optimizer, method) for method in ("init", "update")):
        raise OptionError(f"optimizer must be one from Optax, such as optax.adamw(2e-5); found {optimizer!r}")
    inner = optax.with_extra_args_support(optimizer)

    def init(weights: Weights) -> Any:
        logging.getLogger("absl").addFilter(_is_not_about_fast_weights)
        state = inner.init(weights)
        if _parts(state, optax.contrib.DifferentiallyPrivateAggregateState):
            raise OptionError("this optimizer needs the gradient of each example, and a step has only their mean")
        return LookaheadState(weights, state) if _parts(state, optax.LookaheadState) else state

    def update(gradients: Weights, state: Any, weights: Weights, *, value: Array, slope_at: Slope | None) -> Any:
        extras = _extras(state, value, gradients, slope_at)
        try:
            if not isinstance(state, LookaheadState):
                return inner.update(gradients, state, weights, **extras)
            changes, rest = inner.update(gradients, state.inner, optax.LookaheadParams(weights, state.slow), **extras)
            return changes.fast, LookaheadState(optax.apply_updates(state.slow, changes.slow), rest)
        except OptionError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise OptionError(
                f"the optimizer failed: {type(error).__name__}: {error}\nIt gets the gradients and the weights as "
                "dicts by name, and the loss as value="
            ) from error

    return optax.GradientTransformationExtraArgs(init, update)


def _extras(state: Any, value: Array, gradients: Weights, slope_at: Slope | None) -> dict[str, Any]:
    """The keywords that an optimizer with this state takes. Optax's have no common set."""

    def again(weights: Weights) -> tuple[Array, Weights]:
        if slope_at is None:
            raise OptionError(
                "this optimizer computes the loss again, which needs a step that is one executable: with no "
                "accumulate=, no batch that is split, and no shape that depends on data"
            )
        return slope_at(weights)

    loss_at = jax.custom_vjp(lambda weights: again(weights)[0])
    loss_at.defvjp(again, lambda slopes, dy: (jax.tree.map(lambda slope: slope * dy.astype(slope.dtype), slopes),))
    if _parts(state, optax.contrib.SAMState):
        return {"grad_fn": lambda weights, _: again(weights)[1]}
    if _parts(state, optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState):
        return {"value": value, "grad": gradients, "value_fn": loss_at}
    return {"value": value, **({"obj_fn": loss_at} if _parts(state, optax.contrib.HutchinsonState) else {})}


def keeps_own_weights(state: Any) -> bool:
    """Whether `tuned_weights` differ from the trainer's parameters."""
    return bool(_parts(state, *_OWN_WEIGHTS))


def tuned_weights(state: Any, weights: Weights) -> Weights:
    """The weights to evaluate and export, for those at which gradients are taken."""
    for part in _parts(state, *_OWN_WEIGHTS):
        own = {name: array for name, array in _own_weights(part).items() if name in weights}
        if isinstance(part, optax.contrib.ScheduleFreeState):
            own = optax.contrib.schedule_free_eval_params(part._replace(z=own), {name: weights[name] for name in own})
        elif isinstance(part, optax.contrib.SAMState):  # between two updates the weights are the worst nearby
            own = {name: jnp.where(part.steps_since_sync == 0, weights[name], array) for name, array in own.items()}
        weights = tuned_weights(tuple(part), weights | {name: a.astype(weights[name].dtype) for name, a in own.items()})
    return weights


def with_weights(state: Any, values: Mapping[str, Array]) -> Any:
    """The state after `values` have replaced weights, so that they are the `tuned_weights` too."""

    def replaced(part: Any) -> Any:
        if type(part) not in _OWN_WEIGHTS:
            return part
        part, field = type(part)(*with_weights(tuple(part), values)), _OWN_WEIGHTS[type(part)]
        own = {name: jnp.array(values[name], a.dtype) for name, a in _own_weights(part).items() if name in values}
        return part._replace(**{field: getattr(part, field) | own}) if own else part

    return jax.tree.map(replaced, state, is_leaf=_is_a(*_OWN_WEIGHTS))


def _own_weights(part: Any) -> Weights:
    """Under a mask, the other names have a placeholder."""
    held = getattr(part, _OWN_WEIGHTS[type(part)]) or {}
    return {name: array for name, array in held.items() if not isinstance(array, optax.MaskedNode)}


def _parts(state: Any, *kinds: type) -> list[Any]:
    """The outermost states of these kinds, however the optimizer is wrapped and chained."""
    return list(filter(_is_a(*kinds), jax.tree.leaves(state, is_leaf=_is_a(*kinds))))


def _is_a(*kinds: type) -> Callable[[Any], bool]:
    return lambda part: isinstance(part, kinds)


def _is_not_about_fast_weights(record: logging.LogRecord) -> bool:
    return "passed to lookahead init" not in record.getMessage()
