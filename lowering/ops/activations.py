"""Activations. Those missing here run through ONNX's function bodies."""

import math

import jax
import jax.numpy as jnp

from ..context import Array
from ..registry import lowers


@lowers("Relu")
def relu(x: Array) -> Array:
    return jax.nn.relu(x)


@lowers("Sigmoid")
def sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@lowers("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    # jax.nn.gelu goes through erfc, which XLA expands to several times the code of erf.
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@lowers("Softmax")
def softmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.softmax(x, axis) if x.size else x


@lowers("LogSoftmax")
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.log_softmax(x, axis) if x.size else x


@lowers("Softplus")
def softplus(x: Array) -> Array:
    return jnp.logaddexp(x, 0)
