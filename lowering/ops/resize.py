"""Resize, one axis at a time. Positions and weights are worked out on the host, unless the axis is very long."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array, is_known
from .numerics import MAX_HOST_LENGTH, along, as_float, chosen, exact_quotient, is_integer

MAX_RESIZED_LENGTH = 1 << 28

_ROUNDINGS: dict[str, Callable[[Any, Array], Array]] = {
    "ceil": lambda xp, position: xp.ceil(position),
    "floor": lambda xp, position: xp.floor(position),
    "round_prefer_ceil": lambda xp, position: xp.floor(position + 0.5),
    "round_prefer_floor": lambda xp, position: xp.ceil(position - 0.5),
}


@dataclass(frozen=True)
class _Axis:
    """How one axis changes. `exact_size` is `size` before rounding, and `start` and `end` give the crop."""

    old_size: int
    size: int
    exact_size: float
    scale: float | Fraction
    start: float = 0.0
    end: float = 1.0

    def sources(self, xp: Any, mode: str, dtype: Any) -> Array:
        """The position in the input of each output element."""
        x, last = xp.arange(self.size, dtype=dtype), self.old_size - 1

        def corners() -> Array:
            return _divided(x * last, max(self.size - 1, 1))

        def crop() -> Array:
            return self.start * last + (self.end - self.start) * (corners() if self.size > 1 else x + last / 2)

        def centered() -> Array:
            return self._unscaled(x + 0.5) - 0.5

        positions = {
            "align_corners": corners,
            "asymmetric": lambda: self._unscaled(x),
            "half_pixel": centered,
            "half_pixel_symmetric": lambda: centered() + self.old_size / 2 * (1 - self.size / self.exact_size),
            "pytorch_half_pixel": lambda: centered() if self.size > 1 else x,
            "tf_crop_and_resize": crop,
            "tf_half_pixel_for_nn": lambda: self._unscaled(x + 0.5),
        }
        return chosen("coordinate_transformation_mode", mode, positions)()

    def _unscaled(self, x: Array) -> Array:
        if isinstance(self.scale, Fraction):  # a single rounding leaves a whole or half position exact
            return _divided(x * self.scale.denominator, self.scale.numerator)
        return _divided(x, self.scale)


def _divided(x: Array, divisor: float) -> Array:
    return x / x.dtype.type(divisor) if is_known(x) else exact_quotient(x, jnp.asarray(divisor, x.dtype))


def cubic_weight(distance: Array, a: float = -0.75, xp: Any = np) -> Array:
    """Keys' cubic convolution kernel."""
    d = abs(distance)
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, xp.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _plan(old_sizes: list[int], scales: Array, sizes: Array, policy: str) -> list[tuple[int, float, float | Fraction]]:
    """The size, the exact size and the scale of each axis."""
    given = scales if sizes is None or not sizes.size else sizes
    if given is None or given.shape != (len(old_sizes),):
        raise ValueError(f"expected {len(old_sizes)} scales or sizes")
    if given is scales:
        if not ((scales > 0) & np.isfinite(scales)).all():
            raise ValueError(f"scales must be positive; found {scales.tolist()}")
        # The product is rounded to float32 like the scale, so that 0.7 of 10 is 7.
        return [(int(scale * old), float(scale * old), float(scale)) for old, scale in zip(old_sizes, scales)]
    if (sizes < 0).any() or any(size and not old for old, size in zip(old_sizes, sizes.tolist())):
        raise ValueError(f"axes of {old_sizes} cannot take the sizes {sizes.tolist()}")
    ratios = [Fraction(size, max(old, 1)) for old, size in zip(old_sizes, sizes.tolist())]
    pick = chosen("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": min, "not_smaller": max})
    if pick is None:
        return [(size, size, ratio) for size, ratio in zip(sizes.tolist(), ratios)]
    return [(int(pick(ratios) * old + 0.5), float(pick(ratios) * old), pick(ratios)) for old in old_sizes]


def _take(x: Array, indices: Array, axis: int) -> Array:
    indices = indices.clip(0, x.shape[axis] - 1).astype(np.int32)
    repeats = len(indices) // x.shape[axis]
    if is_known(indices) and np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)  # a broadcast, whose gradient is a sum and not a scatter
    return x.at[*[slice(None)] * axis, indices].get(mode="promise_in_bounds")


def _interpolate(
    x: Array, axis: int, sources: Array, radius: int, squeeze: float, a: float, exclude_outside: int
) -> Array:
    """Filters with a kernel of `radius` 1 (linear) or 2 (cubic), which antialiasing widens by 1 / `squeeze`."""
    reach = math.ceil(radius / squeeze)
    xp = np if is_known(sources) else jnp
    first, offsets = xp.floor(sources), range(1 - reach, reach + 1)

    def weigh(taps: Array) -> Array:
        distances = (taps - sources) * squeeze
        weights = xp.maximum(1 - abs(distances), 0) if radius == 1 else cubic_weight(distances, a, xp)
        return weights * ((taps >= 0) & (taps < x.shape[axis])) if exclude_outside else weights

    def share(weights: Array, total: Array) -> Array:
        return along((weights / xp.where(total == 0, 1, total)).astype(x.dtype).T, axis, x.ndim)

    if reach > 2:
        weights = weigh(taps := first + xp.arange(offsets.start, offsets.stop)[:, None])
        return (_take(x, taps.T, axis) * share(weights, weights.sum(0))).sum(axis + 1)
    each = [weigh(first + offset) for offset in offsets]  # apart, so that XLA fuses them all into one loop
    return sum(_take(x, first + offset, axis) * share(weights, sum(each)) for offset, weights in zip(offsets, each))


@lowers("Resize", known=["roi", "scales", "sizes"])
def resize(
    x: Array,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    radius = chosen("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    crops = coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None and roi.size
    regions = roi.reshape(2, -1).T.tolist() if crops else [(0.0, 1.0)] * len(axes)
    plan = _plan([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    changes = {axis: _Axis(x.shape[axis], *step, *region) for axis, step, region in zip(axes, plan, regions)}
    shape = [changes[axis].size if axis in changes else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return jnp.zeros(shape, x.dtype)
    y = as_float(x) if radius else x
    for axis, change in sorted(changes.items(), key=lambda item: item[1].scale):  # shrink first
        if (change.scale, change.start, change.end) == (1, 0, 1):
            continue
        if change.size > MAX_RESIZED_LENGTH:
            raise ValueError(f"it would give axis {axis} {change.size:,} elements; the limit is {MAX_RESIZED_LENGTH:,}")
        # A scale of 0.7 is not quite that, and rounding as other runtimes do gives the pixel that was meant.
        is_rounded = not radius and not isinstance(change.scale, Fraction)
        xp = np if change.size <= MAX_HOST_LENGTH else jnp
        sources = change.sources(xp, coordinate_transformation_mode, np.float32 if is_rounded else np.float64)
        if radius:
            squeeze = min(float(change.scale), 1) if antialias else 1
            y = _interpolate(y, axis, sources, radius, squeeze, cubic_coeff_a, exclude_outside)
        else:
            y = _take(y, chosen("nearest_mode", nearest_mode, _ROUNDINGS)(xp, sources), axis)
        if crops:
            outside = along((sources < 0) | (sources > change.old_size - 1), axis, x.ndim)
            y = jnp.where(outside, np.array(extrapolation_value).astype(y.dtype), y)
    if radius and is_integer(x):
        y = jnp.clip(jnp.round(y), jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return y.astype(x.dtype)
