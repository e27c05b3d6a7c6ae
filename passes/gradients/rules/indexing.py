"""Slices, gathers and scatters."""

from ....graph import Builder, Tensor
from ..registry import Terms, generic_gradient, gradient
from .common import rank_of, zeros_like

generic_gradient("Slice", "Concat", "Conv", "MaxPool", "GlobalAveragePool", "ReduceMean", "ReduceSum")


@gradient("Gather", operands=[0])
def gather(b: Builder, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Terms:
    rows = b.Unsqueeze(b.cast(indices, "int64"), [-1])
    if axis == 0:
        return lambda: b.ScatterND(zeros_like(b, x), rows, dy, reduction="add")
    rank, count = rank_of(x), rank_of(indices)
    axis %= rank
    before, after = range(axis), range(axis + 1, rank)
    zeros = b.Transpose(zeros_like(b, x), perm=[axis, *before, *after])
    updates = b.Transpose(dy, perm=[*range(axis, axis + count), *before, *range(axis + count, rank + count - 1)])
    return lambda: b.Transpose(
        b.ScatterND(zeros, rows, updates, reduction="add"), perm=[*range(1, axis + 1), 0, *after]
    )


generic_gradient("SoftmaxCrossEntropyLoss")
