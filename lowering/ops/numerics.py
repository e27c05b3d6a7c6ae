"""What rules share about element types."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.context import Array, current, is_known

# A table with an entry for each position of a longer axis is worked out on the device, where it takes no memory.
MAX_HOST_LENGTH = 1 << 16


def is_integer(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def lowest(dtype: Any) -> Any:
    return False if dtype == jnp.bool else jnp.iinfo(dtype).min if jnp.issubdtype(dtype, jnp.integer) else -jnp.inf


def highest(dtype: Any) -> Any:
    return True if dtype == jnp.bool else jnp.iinfo(dtype).max if jnp.issubdtype(dtype, jnp.integer) else jnp.inf


def widened(x: Array) -> Array:
    """`x` in float32 if it is a narrower float, which sums and exponentials would overflow or round away."""
    return x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 else x


def as_float(x: Array) -> Array:
    """`x` in a float type of at least 32 bits that holds its values."""
    return widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(np.float64)


def rounds_once(rule: Callable[..., Array]) -> Callable[..., Array]:
    """Makes a rule compute on its first operand `as_float`, and return that operand's type."""

    @functools.wraps(rule)
    def wrapped(x: Array, *operands: Array, **attrs: Any) -> Array:
        return rule(as_float(x), *operands, **attrs).astype(x.dtype)

    return wrapped


def exact_quotient(a: Array, b: Array) -> Array:
    """`a / b`, rounded as IEEE 754 says, for where the last bit decides which integer is nearest."""
    dtype = jnp.result_type(a, b)
    if current().target.divides_exactly or dtype == np.float64:
        return a / jnp.where(a == a, b, a)  # XLA would multiply by the reciprocal of a constant or broadcast divisor
    # A GPU's float32 division is approximate. Without the explicit rounding, LLVM narrows this one to it again.
    wide = a.astype(np.float64) / b.astype(np.float64)
    return jax.lax.reduce_precision(wide, 11, jnp.finfo(dtype).nmant).astype(dtype)


def root(total: Array, p: float) -> Array:
    """The `p`-th root of a sum of powers. Its gradient at zero is zero, where the plain formula's is NaN."""
    is_zero = total == 0
    safe = jnp.where(is_zero, 1, total)
    return jnp.where(is_zero, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))


def first_extreme(name: str, x: Array, axis: int) -> Array:
    """The "argmax" or "argmin" along `axis`. JAX cannot lower an int64 one inside a caller's 32-bit `jit`."""
    if is_known(x):
        return getattr(np, name)(x, axis)
    return getattr(jax.lax, name)(x, range(x.ndim)[axis], np.int32 if x.shape[axis] < 2**31 else np.int64)


def along(values: Array, axis: int, rank: int) -> Array:
    """`values`, shaped so that its first axis broadcasts along `axis` of a tensor of `rank`."""
    return values.reshape(*values.shape, *[1] * (rank - 1 - axis % rank))


def per_channel(values: Array, like: Array) -> Array:
    """`values`, shaped to broadcast along axis 1 of `like`."""
    return along(values, 1, like.ndim) if like.ndim > 1 else values


def chosen(name: str, value: Any, options: dict[Any, Any]) -> Any:
    """The option that the attribute `name` selects."""
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; found {value!r}")
    return options[value]
