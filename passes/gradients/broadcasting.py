"""Undoes broadcasting, for every rule."""

from ...graph import Builder, Tensor
from ...graph.ir import Shape


def unbroadcast(b: Builder, gradient: Tensor, operand: Tensor, result: Tensor) -> Tensor:
    """Sums `gradient`, which has the shape of `result`, down to the shape of `operand`."""
    return sum_to(b, gradient, operand, result.dims)


def sum_to(b: Builder, gradient: Tensor, operand: Tensor, dims: Shape | None) -> Tensor:
    """Sums `gradient`, of shape `dims`, down to the shape of `operand`."""
    if operand.dims is None or dims is None:
        return _sum_at_run_time(b, gradient, operand)
    added = len(dims) - len(operand.dims)
    stretched = []
    for axis, (size, full) in enumerate(zip(operand.dims, dims[added:])):
        if size == 1 and full != 1:
            stretched.append(axis)
        elif not isinstance(size, int) and (size is None or size != full):
            return _sum_at_run_time(b, gradient, operand)  # it may be 1 in one run and not in the next
    if added:
        gradient = b.ReduceSum(gradient, list(range(added)), keepdims=0)
    return b.ReduceSum(gradient, stretched) if stretched else gradient


def _sum_at_run_time(b: Builder, gradient: Tensor, operand: Tensor) -> Tensor:
    (total,) = b.kernel("SumToShape", _sum_to_shape, [gradient, b.Shape(operand)])
    total.dtype = gradient.dtype
    return total


def _sum_to_shape(b: Builder, x: Tensor, shape: Tensor) -> list[Tensor]:
    full = b.Shape(x)
    padded = b.Concat(b.Expand(b.constant(1), b.Sub(b.Shape(full), b.Shape(shape))), shape, axis=0)
    axes = b.Squeeze(b.NonZero(b.Not(b.Equal(padded, full))), [0])
    return [b.Reshape(b.ReduceSum(x, axes, noop_with_empty_axes=1), shape, allowzero=1)]
