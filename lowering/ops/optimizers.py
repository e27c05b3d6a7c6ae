"""The optimizer steps of the ai.onnx.preview.training domain."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array
from .numerics import chosen

_DOMAIN = "ai.onnx.preview.training"


def _for_each_tensor(
    step: Callable[..., tuple[Array, ...]], operands: Sequence[Array], kinds: int
) -> tuple[Array, ...]:
    """Operands come as all tensors, then all gradients, then each kind of state; so do the results."""
    count = len(operands) // kinds
    results = [[new.astype(operands[k].dtype) for new in step(*operands[k::count])] for k in range(count)]
    return tuple(new for kind in zip(*results) for new in kind)


@lowers(f"{_DOMAIN}.Adagrad")
def adagrad(
    rate: Array,
    time: Array,
    *operands: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    def step(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        return x - rate / (1 + time * decay_factor) * gradient / (jnp.sqrt(squares) + epsilon), squares

    return _for_each_tensor(step, operands, 3)


@lowers(f"{_DOMAIN}.Adam")
def adam(
    rate: Array,
    time: Array,
    *operands: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    steps = jnp.maximum(time, 1).astype(float)
    rate = jnp.where(time > 0, rate * jnp.sqrt(1 - beta**steps) / (1 - alpha**steps), rate).astype(rate.dtype)

    def step(x: Array, gradient: Array, mean: Array, square: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        mean, square = alpha * mean + (1 - alpha) * gradient, beta * square + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - rate * mean / (jnp.sqrt(square) + epsilon)), mean, square

    return _for_each_tensor(step, operands, 4)


@lowers(f"{_DOMAIN}.Momentum")
def momentum(
    rate: Array, time: Array, *operands: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    looks_ahead = chosen("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + jnp.where(time > 0, beta * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _for_each_tensor(step, operands, 3)
