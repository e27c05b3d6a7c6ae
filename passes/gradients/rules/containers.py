"""Sequences and optionals. The cotangent of a sequence is a sequence of cotangents."""

import functools
from typing import Any

from ....graph import Builder, Tensor
from ..registry import Terms, generic_gradient, gradient, zero_gradient
from .common import reshape_like

zero_gradient("SequenceLength", "OptionalHasElement")
generic_gradient("SequenceAt", "SequenceErase", "ConcatFromSequence", operands=[0])
generic_gradient("SequenceMap", "Optional", "OptionalGetElement")


@gradient("SequenceConstruct")
def construct(b: Builder, dy: Tensor, y: Tensor, *items: Tensor) -> Terms:
    return [functools.partial(b.SequenceAt, dy, position) for position in range(len(items))]


@gradient("SequenceInsert", operands=[0, 1])
def insert(b: Builder, dy: Tensor, y: Tensor, items: Tensor, item: Tensor, position: Tensor | None = None) -> Terms:
    index = length = b.SequenceLength(items)
    if position is not None:
        index = b.cast(position, "int64")
        index = b.Where(b.Less(index, 0), b.Add(index, length), index)
    return lambda: b.SequenceErase(dy, index), lambda: b.SequenceAt(dy, index)


@gradient("SplitToSequence", operands=[0])
def split(b: Builder, dy: Tensor, y: Tensor, x: Tensor, lengths: Tensor | None = None, **attrs: Any) -> Terms:
    is_squeezed = lengths is None and not attrs.get("keepdims", 1)
    return lambda: reshape_like(b, b.ConcatFromSequence(dy, axis=attrs.get("axis", 0), new_axis=int(is_squeezed)), x)
