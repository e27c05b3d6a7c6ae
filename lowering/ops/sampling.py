"""Ops that read an image at positions given by data."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array, check_size, known
from .indexing import require_within
from .numerics import along, chosen, per_channel, rounds_once
from .resize import cubic_weight
from .windows import Window

# The pixels along one axis that a position is made from: their whole-numbered positions and their weights.
Taps = list[tuple[Array, Array]]


def _nearest(position: Array) -> Taps:
    return [(jnp.round(position), jnp.ones_like(position))]


def _linear(position: Array) -> Taps:
    low = jnp.floor(position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


def _cubic(position: Array) -> Taps:
    low = jnp.floor(position)
    return [(low + step, cubic_weight(position - low - step, xp=jnp)) for step in range(-1, 3)]


def _terms(x: Array, images: Array, axes: Sequence[Taps], zero_outside: bool) -> list[Array]:
    """The weighted pixels of `x` that add up to each sample, with the channels last. `images` picks from the batch."""
    pixels, terms = jnp.moveaxis(x, 1, -1), []
    for corner in itertools.product(*axes):
        index = [jnp.clip(at, 0, size - 1).astype(np.int32) for (at, _), size in zip(corner, x.shape[2:])]
        term = pixels.at[images, *index].get(mode="fill") * math.prod(weight[..., None] for _, weight in corner)
        if zero_outside:
            inside = functools.reduce(jnp.logical_and, [at == clipped for (at, _), clipped in zip(corner, index)])
            term = jnp.where(inside[..., None], term, 0)
        terms.append(term)
    return terms


def _reflected(position: Array, size: int, align_corners: int) -> Array:
    margin = 0 if align_corners else 0.5
    span = max(size - 1 + 2 * margin, 1)
    return span - jnp.abs((position + margin) % (2 * span) - span) - margin


@lowers("GridSample")
@rounds_once
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    taps_at = chosen("mode", mode, {"nearest": _nearest, "linear": _linear, "cubic": _cubic})
    zero_outside = chosen("padding_mode", padding_mode, {"zeros": True, "border": False, "reflection": False})
    grid, axes = grid.astype(jnp.promote_types(grid.dtype, x.dtype)), []
    for size, unit in zip(x.shape[2:], jnp.unstack(grid, axis=-1)[::-1], strict=True):
        taps = taps_at((unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2)
        if padding_mode == "reflection":
            taps = [(_reflected(position, size, align_corners), weight) for position, weight in taps]
        axes.append(taps)
    images = along(jnp.arange(len(x)), 0, grid.ndim - 1)
    return jnp.moveaxis(sum(_terms(x, images, axes, zero_outside)), -1, 1)


@lowers("DeformConv")
@rounds_once
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    **geometry: Any,
) -> Array:
    (batch, channels, *sizes), rank = x.shape, x.ndim - 2
    window = Window.over(sizes, w.shape[2:], **geometry)
    steps, kernel, count = window.output_sizes(sizes), math.prod(window.shape), batch * offset_group
    offsets = offsets.astype(x.dtype).reshape(count, *window.shape, rank, *steps)
    axes = [
        _linear(shift + positions.astype(x.dtype))
        for shift, positions in zip(jnp.unstack(offsets, axis=1 + rank), window.positions(sizes))
    ]
    images = x.reshape(count, channels // offset_group, *sizes)
    samples = sum(_terms(images, along(jnp.arange(count), 0, 1 + 2 * rank), axes, zero_outside=True))
    if mask is not None:
        samples *= mask.reshape(count, *window.shape, *steps, 1)
    columns = jnp.moveaxis(samples, -1, 1).reshape(batch, group, channels // group * kernel, math.prod(steps))
    y = (w.reshape(group, len(w) // group, -1) @ columns).reshape(batch, len(w), *steps)
    return y if bias is None else y + per_channel(bias, y)


def _require_images(images: Array, x: Array) -> None:
    require_within(images, 0, len(x), f"batch index {{}} is out of range for {len(x)} images")


@lowers("RoiAlign")
@rounds_once
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    _require_images(images, x)
    averages, bins = chosen("mode", mode, {"avg": True, "max": False}), (output_height, output_width)
    modes = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    shift = chosen("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    corners = rois.astype(x.dtype).reshape(len(rois), 2, 2)[..., ::-1] * spatial_scale - shift
    starts, extents = corners[:, 0], corners[:, 1] - corners[:, 0]
    bin_sizes = (extents if shift else jnp.maximum(extents, 1)) / np.array(bins, x.dtype)
    if sampling_ratio > 0:
        counts, most = jnp.full_like(starts, sampling_ratio), [sampling_ratio] * 2
    else:
        # The number of samples depends on the regions. Powers of two keep the number of executables small.
        counts = jnp.maximum(jnp.ceil(jax.lax.stop_gradient(bin_sizes)), 0)
        most = (2 ** known(jnp.ceil(jnp.log2(counts.max(0, initial=1))).astype(np.int64))).tolist()

    def add_sample(total: Array, sample: Array) -> tuple[Array, None]:
        axes, offsets = [], bin_sizes * (sample + 0.5) / jnp.maximum(counts, 1)
        for axis, size in enumerate(x.shape[2:]):
            start, step, offset = (values[:, axis, None, None] for values in (starts, bin_sizes, offsets))
            position = start + along(jnp.arange(bins[axis], dtype=x.dtype), axis, 2) * step + offset
            near = (position >= -1) & (position <= size)
            axes.append([(at, weight * near) for at, weight in _linear(jnp.clip(position, 0, size - 1))])
        terms = _terms(x, images[:, None, None], axes, zero_outside=False)
        updated = total + sum(terms) if averages else functools.reduce(jnp.maximum, terms, total)
        return jnp.where(along((sample < counts).all(1), 0, 4), updated, total), None

    check_size(most)
    initial = jnp.full((len(rois), *bins, x.shape[1]), 0 if averages else -np.inf, x.dtype)
    total, _ = jax.lax.scan(add_sample, initial, jnp.indices(most, x.dtype).reshape(2, -1).T)
    taken = along(counts.prod(1), 0, 4)
    return jnp.moveaxis(total / jnp.maximum(taken, 1) if averages else jnp.where(taken > 0, total, 0), -1, 1)


@lowers("MaxRoiPool")
@rounds_once
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Array:
    images = rois[:, 0].astype(np.int64)
    _require_images(images, x)

    def members(first: Array, last: Array, bins: int, size: int) -> Array:
        edges, positions = jnp.arange(bins + 1) * jnp.maximum(last - first + 1, 1), jnp.arange(size) - first
        return (positions >= edges[:-1, None] // bins) & (positions < -(-edges[1:, None] // bins))

    def pool(region: tuple[Array, Array]) -> Array:
        image, (left, top, right, bottom) = region
        rows = members(top, bottom, pooled_shape[0], x.shape[2])
        columns = members(left, right, pooled_shape[1], x.shape[3])
        strips = jnp.where(rows[:, :, None], x[image][:, None], -np.inf).max(2)
        maxima = jnp.where(columns, strips[:, :, None], -np.inf).max(3)
        return jnp.where(rows.any(1)[:, None] & columns.any(1), maxima, 0)

    return jax.lax.map(pool, (images, jax.lax.round(rois[:, 1:].astype(x.dtype) * spatial_scale).astype(np.int64)))
