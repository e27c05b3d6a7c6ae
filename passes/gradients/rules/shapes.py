"""Ops that rearrange elements."""

import functools
from typing import Any

import numpy as np

from ....graph import Builder, Node, Tensor
from ..registry import Terms, gradient
from ..values import zeros_like
from .common import flat, moved_back, reshape_like, size_along, sizes


@gradient("Identity")
def identity(b: Builder, dy: Tensor, y: Tensor, x: Tensor) -> Terms:
    return lambda: dy


@gradient("Expand", operands=[0], broadcasts=True)
def expand(b: Builder, dy: Tensor, y: Tensor, x: Tensor, shape: Tensor) -> Terms:
    return lambda: dy


@gradient("suture.SumToShape", operands=[0])
def sum_to_shape(b: Builder, dy: Tensor, y: Tensor, x: Tensor, shape: Tensor) -> Terms:
    return lambda: b.Expand(dy, b.shape(x))


@gradient("Flatten", "Reshape", "Squeeze", "Unsqueeze", operands=[0])
def reshape(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *rest: Tensor, **attrs: Any) -> Terms:
    return lambda: reshape_like(b, dy, x)


@gradient("Transpose")
def transpose(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, perm: list[int] | None = None) -> Terms:
    return lambda: b.Transpose(dy, perm=np.argsort(perm).tolist() if perm else None)


@gradient("Split", operands=[0])
def split(
    b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, cotangents: list[Tensor | None], **attrs: Any
) -> Terms:
    parts = [cotangent or zeros_like(b, output) for cotangent, output in zip(cotangents, node.outputs)]
    return lambda: b.Concat(*parts, axis=attrs.get("axis", 0))


@gradient("Concat")
def concat(b: Builder, dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Terms:
    lengths = [None if part.dims is None else part.dims[axis] for part in parts]
    is_static = all(isinstance(length, int) for length in lengths)
    split: Any = lengths if is_static else b.Concat(*(size_along(b, part, axis) for part in parts), axis=0)
    pieces = b.node("Split", [dy, split], len(parts), axis=axis)
    return [functools.partial(pieces.__getitem__, position) for position in range(len(parts))]


@gradient("Tile", operands=[0])
def tile(b: Builder, dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor, *, node: Node) -> Terms:
    return moved_back(b, node, dy)


@gradient("Trilu", operands=[0])
def trilu(b: Builder, dy: Tensor, y: Tensor, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Terms:
    return lambda: b.Trilu(dy, k, upper=upper)


@gradient("ReverseSequence", operands=[0])
def reverse_sequence(b: Builder, dy: Tensor, y: Tensor, x: Tensor, lengths: Tensor, **attrs: Any) -> Terms:
    return lambda: b.ReverseSequence(dy, lengths, **attrs)


@gradient("SpaceToDepth")
def space_to_depth(b: Builder, dy: Tensor, y: Tensor, x: Tensor, **attrs: Any) -> Terms:
    return lambda: b.DepthToSpace(dy, **attrs)


@gradient("DepthToSpace")
def depth_to_space(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Terms:
    block = b.constant([blocksize])
    split = b.Concat(sizes(b, y, 0, 2), sizes(b, x, 2, 3), block, sizes(b, x, 3), block, axis=0)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return lambda: reshape_like(b, b.Transpose(b.Reshape(dy, split, allowzero=1), perm=order), x)


@gradient("Pad", operands=[0, 2])
def pad(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    node: Node,
    mode: str = "constant",
) -> Terms:
    if mode != "constant":
        return moved_back(b, node, dy, settings=[1, 3]), None, value and (lambda: zeros_like(b, value))

    def of_value() -> Tensor:
        assert value is not None
        is_padding = b.Pad(zeros_like(b, x), pads, b.like(1, x), axes)
        return reshape_like(b, b.ReduceSum(b.Mul(dy, is_padding)), value)

    return lambda: b.Pad(dy, b.Neg(pads), None, axes), None, of_value


@gradient("CenterCropPad", operands=[0])
def center_crop_pad(
    b: Builder, dy: Tensor, y: Tensor, x: Tensor, shape: Tensor, *, axes: list[int] | None = None
) -> Terms:
    return lambda: b.CenterCropPad(dy, b.shape(x) if axes is None else b.Gather(b.shape(x), axes), axes=axes)


@gradient("Range", operands=[0, 2])
def range_(b: Builder, dy: Tensor, y: Tensor, start: Tensor, limit: Tensor, delta: Tensor, **attrs: Any) -> Terms:
    steps = b.CastLike(b.Range(0, b.Size(y), 1), dy)
    return (
        lambda: reshape_like(b, b.ReduceSum(dy), start),
        None,
        lambda: reshape_like(b, b.ReduceSum(b.Mul(flat(b, dy), steps)), delta),
    )
