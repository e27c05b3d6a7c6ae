"""Resize. It is linear and works axis by axis, so resizing a probe reveals the map that it applies to each axis."""

from typing import Any

from ....graph import Builder, Node, Tensor
from ..registry import NotPortable, Terms, gradient
from ..values import cast_like
from .common import fused, positions_along, rank_of, size_along
from .indexing import add_slices


@gradient("Resize", operands=[0])
def resize(b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, **attrs: Any) -> Terms:
    if attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":  # one axis then depends on the others
        raise NotPortable
    return fused(b, node, dy, 0, _resize_back)


def _resize_back(
    b: Builder,
    dy: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: list[int] | None = None,
    **attrs: Any,
) -> Tensor:
    rank = rank_of(x)
    axes = [axis % rank for axis in axes or range(rank)]
    attrs["extrapolation_value"] = 0.0
    for k, axis in enumerate(axes):

        def resized(probe: Tensor, k: int = k) -> Tensor:
            """Resizes axis 0 of a matrix as the node resizes this axis."""
            region = roi and b.Gather(b.Concat(roi, b.like([0, 1], roi), axis=0), [k, -2, k + len(axes), -1])
            factors = scales and b.Concat(b.Gather(scales, [k]), b.like([1], scales), axis=0)
            target = sizes and b.Concat(b.Gather(sizes, [k]), b.Shape(probe, start=1), axis=0)
            return b.Resize(probe, region, None if sizes else factors, target, **attrs)

        positions = b.Unsqueeze(positions_along(b, x, axis), [1])
        if attrs.get("mode", "nearest") == "nearest":
            # Counted from 1, which leaves 0 for the elements that were extrapolated.
            origins = b.cast(resized(b.cast(b.Add(positions, 1), "float32")), "int64")
            before, after = b.Shape(dy, end=axis), b.Shape(dy, start=axis + 1)
            length = b.Add(size_along(b, x, axis), 1)
            frame = b.Expand(b.like(0, dy), b.Concat(before, length, after, axis=0))
            dy = b.Slice(add_slices(b, dy, frame, origins, axis), [1], length, [axis])
        else:
            weights = resized(cast_like(b, b.Equal(positions, b.Transpose(positions)), dy))
            swap = list(range(rank))
            swap[axis], swap[-1] = swap[-1], swap[axis]
            dy = b.Transpose(b.MatMul(b.Transpose(dy, perm=swap), weights), perm=swap)
    return dy


@gradient("AffineGrid", operands=[0], wide=True)
def affine_grid(b: Builder, dy: Tensor, y: Tensor, theta: Tensor, size: Tensor, **attrs: Any) -> Terms:
    """The grid is linear in `theta`, and the identity transform gives the coordinates that it multiplies."""
    is_diagonal = b.Equal(b.Unsqueeze(positions_along(b, theta, 1), [1]), positions_along(b, theta, 2))
    base = b.AffineGrid(b.Expand(cast_like(b, is_diagonal, dy), b.shape(theta)), size, **attrs)
    points = b.Concat(b.constant([0, -1]), size_along(b, theta, 1), axis=0)
    homogeneous = b.Pad(b.Reshape(base, points), [0, 1], b.like(1, dy), [2])
    return lambda: b.MatMul(b.Transpose(b.Reshape(dy, points), perm=[0, 2, 1]), homogeneous)
