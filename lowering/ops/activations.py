"""Activations. Those missing here run through ONNX's function bodies."""

import functools
import math

import jax
import jax.numpy as jnp

from ..registry import lowers
from ..tracing.context import Array
from .numerics import first_extreme, rounds_once

# Over a vocabulary the careful sum would put two more copies of the logits in memory.
_MAX_CAREFUL_SUM = 4096


@lowers("Relu")
def relu(x: Array) -> Array:
    return jax.nn.relu(x)


@lowers("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jnp.where(x > 0, x, alpha * x)


@lowers("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


@lowers("Shrink")
@rounds_once
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    """ONNX's function body would round the attributes to an integer input's type."""
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0))


@lowers("Elu")
@rounds_once
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@lowers("Selu")
@rounds_once
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@lowers("Celu")
@rounds_once
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))  # finite gradient for large x


@lowers("Sigmoid")
@rounds_once
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@lowers("HardSigmoid")
@rounds_once
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@lowers("Gelu")
@rounds_once
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    # jax.nn.gelu goes through erfc, which XLA expands to several times the code of erf.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@lowers("Softplus")
@rounds_once
def softplus(x: Array) -> Array:
    return jnp.logaddexp(x, 0)


@lowers("Softmax")
@rounds_once
def softmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.softmax(x, axis) if x.size else x


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def log_total(shifted: Array, axis: int) -> Array:
    """The log of the summed exponentials of values whose maximum is zero. Its 1 would round a small rest away."""
    if shifted.shape[axis] > _MAX_CAREFUL_SUM:
        return jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))
    is_peak = shifted == 0
    rest = jnp.where(is_peak, 0, jnp.exp(shifted)).sum(axis, keepdims=True)
    return jnp.log1p(rest + (is_peak.sum(axis, shifted.dtype, keepdims=True) - 1))


@log_total.defjvp
def _log_total_tangent(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    total = log_total(primals[0], axis)
    return total, (jnp.exp(primals[0] - total) * tangents[0]).sum(axis, keepdims=True)


def below_peak(x: Array, axis: int) -> Array:
    return x - jax.lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))


@lowers("LogSoftmax")
@rounds_once
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = below_peak(x, axis)
    return shifted - log_total(shifted, axis)


@lowers("Hardmax")
def hardmax(x: Array, *, axis: int = -1) -> Array:
    if not x.size:
        return x
    return jax.nn.one_hot(first_extreme("argmax", x, axis), x.shape[axis], dtype=x.dtype, axis=axis)
