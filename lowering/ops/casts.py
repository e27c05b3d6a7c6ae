"""Conversions between element types."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array
from .numerics import as_float, chosen

# The significand, in [0.5, 1), above which each mode of rounding to a power of two goes up.
_ROUNDS_UP_ABOVE = {"up": 0.5, "nearest": np.nextafter(0.75, 0), "down": 1.0}
_EXPONENT_BIAS = 127
_EXPONENT_NAN = 255


def _to_power_of_two(xp: Any, x: Array, saturate: int, round_mode: str) -> Array:
    """float8e8m0, which is a biased exponent alone."""
    significand, exponent = xp.frexp(xp.abs(x.astype(np.float64)))
    exponent = exponent - 1 + (significand > chosen("round_mode", round_mode, _ROUNDS_UP_ABOVE)) + _EXPONENT_BIAS
    code = xp.clip(xp.where(significand == 0, 0, exponent), 0, _EXPONENT_NAN - bool(saturate))
    return xp.where(xp.isfinite(significand), code, _EXPONENT_NAN).astype(np.uint8).view(jnp.float8_e8m0fnu)


def convert(xp: Any, x: Array, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtypes.is_packed(x.dtype) or x.dtype.name.startswith("float8"):
        x = x.astype(np.float32)  # holds every value, and converts to every type
    if dtype == jnp.float8_e8m0fnu:
        return _to_power_of_two(xp, x, saturate, round_mode)
    if dtype.name.startswith("float8") and saturate:
        limit = float(jnp.finfo(dtype).max)
        x = xp.clip(as_float(x), -limit, limit)
    elif dtypes.is_packed(dtype) and jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(x.dtype, jnp.floating):
        # ONNX leaves a float that is out of range undefined. NumPy's small integers make it zero.
        x = xp.where((x > jnp.iinfo(dtype).min - 1) & (x < jnp.iinfo(dtype).max + 1), x, 0).astype(np.int8)
    return x.astype(dtype)


@lowers("Cast")
def cast(xp: Any, x: Array, *, to: int, **rounding: Any) -> Array:
    return convert(xp, x, dtypes.from_onnx(to), **rounding)


@lowers("CastLike", hints=["x"])
def cast_like(x: Array, other: Array, **rounding: Any) -> Array:
    return convert(jnp if isinstance(x, jax.Array) else np, x, other.dtype, **rounding)


@lowers("BitCast")
def bit_cast(xp: Any, x: Array, *, to: int) -> Array:
    dtype = dtypes.from_onnx(to)
    if dtypes.stored_bytes(dtype, [8]) != dtypes.stored_bytes(x.dtype, [8]):
        raise ValueError(f"{dtype} is not as wide as {x.dtype}")
    return x.view(dtype)
