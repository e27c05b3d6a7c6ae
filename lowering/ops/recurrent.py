"""RNN, GRU and LSTM, as scans. The inputs of all steps are projected first, in one matrix product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array, require

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

# Each function, and the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (jax.nn.elu, (1.0,)),
    "hardsigmoid": (lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (jax.nn.leaky_relu, (0.01,)),
    "relu": (jax.nn.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (jax.nn.sigmoid, ()),
    "softplus": (jax.nn.softplus, ()),
    "softsign": (jax.nn.soft_sign, ()),
    "tanh": (jnp.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), (1.0,)),
}


@lowers("RNN")
def rnn(
    x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, initial_h: Array = None, **attrs: Any
) -> State:
    def cell(side: int, f: Sequence[Activation], clip: Activation, projected: Array, h: Array) -> State:
        return (f[0](clip(projected + h @ recurrent[side])),)

    recurrent = _by_side(r)
    return _recur(cell, ["tanh"], x, w, r, _summed(b), lengths, [initial_h], **attrs)


@lowers("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> State:
    def cell(side: int, f: Sequence[Activation], clip: Activation, projected: Array, h: Array) -> State:
        update, reset = jnp.split(f[0](clip(projected[:, :gates] + h @ gating[side])), 2, axis=1)
        if linear_before_reset:
            past = reset * (h @ proposing[side] + inner_bias[side])
        else:
            past = (reset * h) @ proposing[side] + inner_bias[side]
        return ((1 - update) * f[1](clip(projected[:, gates:] + past)) + update * h,)

    size = r.shape[2]
    gates = 2 * size
    gating, proposing = _by_side(r[:, :gates]), _by_side(r[:, gates:])
    b = jnp.zeros((len(w), 6 * size), x.dtype) if b is None else b
    inner_bias = list(b[:, -size:])
    return _recur(cell, ["sigmoid", "tanh"], x, w, r, _summed(b.at[:, -size:].set(0)), lengths, [initial_h], **attrs)


@lowers("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    initial_c: Array = None,
    peepholes: Array = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> State:
    def cell(side: int, f: Sequence[Activation], clip: Activation, projected: Array, h: Array, c: Array) -> State:
        def gate(total: Array, which: int, c: Array) -> Array:
            return f[0](clip(total if peepholes is None else total + peepholes[side].reshape(3, -1)[which] * c))

        entering, leaving, keeping, proposed = jnp.split(projected + h @ recurrent[side], 4, axis=1)
        entering = gate(entering, 0, c)
        c = (1 - entering if input_forget else gate(keeping, 2, c)) * c + entering * f[1](clip(proposed))
        return gate(leaving, 1, c) * f[2](c), c

    recurrent = _by_side(r)
    return _recur(cell, ["sigmoid", "tanh", "tanh"], x, w, r, _summed(b), lengths, [initial_h, initial_c], **attrs)


def _by_side(r: Array) -> list[Array]:
    """Each direction's matrix, sliced and transposed here so that no step does it again."""
    return [matrix.T for matrix in r]


def _summed(b: Array) -> Array:
    return None if b is None else b.reshape(len(b), 2, -1).sum(axis=1)


def _recur(
    cell: Callable[..., State],
    usual: list[str],
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    lengths: Array,
    initial: Sequence[Array],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> State:
    """All hidden states, then the last value of each part of the state."""
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(direction, ())
    if len(w) != len(backward) or hidden_size not in (None, r.shape[2]):
        raise ValueError(f"the weights do not fit direction={direction!r} and hidden_size={hidden_size}")
    if layout:
        x, initial = x.swapaxes(0, 1), [None if part is None else part.swapaxes(0, 1) for part in initial]
    if lengths is not None and lengths.size:
        worst = jnp.where(lengths.min() < 0, lengths.min(), lengths.max())
        require((worst >= 0) & (worst <= len(x)), f"the sequence length {{}} does not fit {len(x)} steps", worst)
    functions = _activations(activations or usual * len(w), activation_alpha, activation_beta)
    limit = (lambda total: total) if clip is None else (lambda total: total.clip(-clip, clip))
    sides = []
    for side, reverse in enumerate(backward):
        own = functools.partial(cell, side, functions[side * len(usual) :], limit)
        state = tuple(jnp.zeros((x.shape[1], r.shape[2]), x.dtype) if part is None else part[side] for part in initial)
        projected = x @ w[side].T
        sides.append(_sweep(own, projected if bias is None else projected + bias[side], state, lengths, reverse))
    hidden, *last = zip(*sides)
    y = jnp.stack(hidden, axis=1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(jnp.stack(parts, axis=layout) for parts in last)


def _sweep(cell: Callable[..., State], projected: Array, state: State, lengths: Array, reverse: bool) -> State:
    def step(state: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        row, is_real = inputs
        new = cell(row, *state)
        if is_real is None:
            return new, new[0]
        return tuple(jnp.where(is_real, *pair) for pair in zip(new, state)), jnp.where(is_real, new[0], 0)

    is_real = None
    if lengths is not None:
        is_real = (jnp.arange(len(projected))[:, None] < lengths)[..., None]
        projected = jnp.where(is_real, projected, 0)  # or a NaN in the padding would reach the gradient
        state = tuple(jnp.where(lengths[:, None] > 0, part, 0) for part in state)  # as onnxruntime does
    state, hidden = jax.lax.scan(step, state, (projected, is_real), reverse=reverse)
    return hidden, *state


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only a function that takes an alpha or a beta uses up one from the list."""
    supplies = iter(alphas), iter(betas)
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [next(supply, default) for supply, default in zip(supplies, defaults)]
        functions.append(functools.partial(_activate, function, settings))
    return functions


def _activate(function: Callable[..., Array], settings: Sequence[float], x: Array) -> Array:
    return function(x, *settings)
