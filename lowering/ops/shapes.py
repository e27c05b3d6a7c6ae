"""Ops that read shapes or rearrange elements."""

import itertools
import math
from typing import Any

import numpy as np

from ...graph import Node
from ..registry import lowers
from ..tracing.context import Array, check_host_size, check_size
from .numerics import chosen
from .sequences import passed_on


@lowers("Shape")
def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@lowers("Size")
def size(x: Array) -> Array:
    return np.array(x.size, np.int64)


@lowers("Identity")
def identity(xp: Any, x: Array) -> Array:
    return passed_on(x)


@lowers("Reshape", known=["shape"])
def reshape(xp: Any, x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape.tolist())]
    if -1 in sizes and 0 in sizes and not allowzero:  # an empty batch: the copied axes do not count
        copied = [axis for axis, size in enumerate(sizes) if size == 0]
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        sizes[sizes.index(-1)] = rest // math.prod(size for size in sizes if size > 0)
    return x.reshape(sizes)


@lowers("Flatten")
def flatten(xp: Any, x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@lowers("Squeeze", known=["axes"])
def squeeze(xp: Any, x: Array, axes: Array = None) -> Array:
    return xp.squeeze(x, None if axes is None or not axes.size else tuple(axes.ravel().tolist()))


@lowers("Unsqueeze", known=["axes"])
def unsqueeze(xp: Any, x: Array, axes: Array) -> Array:
    return xp.expand_dims(x, tuple(axes.ravel().tolist()))


@lowers("Transpose")
def transpose(xp: Any, x: Array, *, perm: list[int] | None = None) -> Array:
    return xp.transpose(x, perm)


@lowers("Expand", known=["shape"])
def expand(xp: Any, x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


@lowers("Tile", known=["repeats"])
def tile(xp: Any, x: Array, repeats: Array) -> Array:
    if repeats.shape != (x.ndim,):
        raise ValueError(f"expected {x.ndim} repeats, found {repeats.tolist()}")
    check_host_size(xp, x.size * math.prod(repeats.tolist()))
    return xp.tile(x, repeats.tolist())


@lowers("Concat")
def concat(xp: Any, *parts: Array, axis: int) -> Array:
    return xp.concatenate(parts, axis)


@lowers("Split", known=["sizes"])
def split(
    xp: Any, x: Array, sizes: Array = None, *, node: Node, axis: int = 0, num_outputs: int | None = None
) -> tuple[Array, ...]:
    length, count = x.shape[axis], len(node.outputs)
    if sizes is None:
        step = -(-length // count)
        if step * (count - 1) > length:
            raise ValueError(f"{length} cannot be split into {count} parts of which only the last is smaller")
        return tuple(xp.split(x, [step * part for part in range(1, count)], axis))
    if sizes.sum() != length:
        raise ValueError(f"the sizes {sizes.tolist()} do not add up to {length}")
    return tuple(xp.split(x, list(itertools.accumulate(sizes.tolist()))[:-1], axis))


@lowers("Pad", known=["pads", "axes"])
def pad(xp: Any, x: Array, pads: Array, value: Array = None, axes: Array = None, *, mode: str = "constant") -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    chosen("mode", mode, dict.fromkeys(["constant", "edge", "reflect", "wrap"]))
    added, removed = np.maximum(widths, 0).tolist(), np.maximum(-widths, 0).tolist()
    if not x.ndim:
        return x
    check_size(padded := [size + sum(ends) for size, ends in zip(x.shape, added)])
    check_host_size(xp, math.prod(padded))
    if mode != "constant":
        x = _cropped(x, removed)
        if xp is np or mode == "edge" or all(max(ends) < size for size, ends in zip(x.shape, added) if any(ends)):
            return xp.pad(x, added, mode)
        return _repeated(xp, x, added, mode)  # JAX would trace each repeat
    # A crop may reach past the data, into the padding at the other end.
    return _cropped(xp.pad(x, added, constant_values=0 if value is None else value.reshape(())), removed)


def _repeated(xp: Any, x: Array, widths: list[list[int]], mode: str) -> Array:
    for axis, (size, (low, high)) in enumerate(zip(x.shape, widths)):
        if not low + high:
            continue
        if not size:
            raise ValueError(f"axis {axis} is empty, so there is nothing to repeat")
        period = size if mode == "wrap" else max(2 * size - 2, 1)
        phase = xp.arange(-low, size + high) % period
        x = xp.take(x, xp.where(phase < size, phase, period - phase), axis, mode="clip")
    return x


def _cropped(x: Array, widths: list[list[int]]) -> Array:
    if any(low + high > size for size, (low, high) in zip(x.shape, widths)):
        raise ValueError("the negative pads remove more than there is")
    return x[tuple(slice(low, size - high) for size, (low, high) in zip(x.shape, widths))]


@lowers("Trilu", hints=["k"])
def trilu(xp: Any, x: Array, k: Array = None, *, upper: int = 1) -> Array:
    diagonal = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    first = 0 if k is None else k.reshape(())
    return xp.where(diagonal >= first if upper else diagonal <= first, x, xp.zeros((), x.dtype))


@lowers("DepthToSpace")
def depth_to_space(xp: Any, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, depth, height, width = x.shape
    channels, block = depth // blocksize**2, (blocksize, blocksize)
    layouts = {"DCR": ((*block, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, *block), (0, 1, 4, 2, 5, 3))}
    parts, order = chosen("mode", mode, layouts)
    blocks = x.reshape(batch, *parts, height, width).transpose(order)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@lowers("SpaceToDepth")
def space_to_depth(xp: Any, x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    batch, channels, height, width = x.shape[0], x.shape[1], x.shape[2] // blocksize, x.shape[3] // blocksize
    order = chosen("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize).transpose(order)
    return blocks.reshape(batch, channels * blocksize**2, height, width)
