"""The floating-point operations of the heavy ops, from the shapes of their inputs and of their first result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .axes import AxisMap

Shape = Sequence[int]
Rule = Callable[[Sequence[Shape], Shape, Mapping[str, Any]], int]


def contraction(axes: AxisMap, inputs: Sequence[Shape]) -> int:
    """Of a product. One of over two factors is taken from left to right."""
    size: dict[int | None, int] = {}
    for labels, shape in zip(axes.inputs, inputs):
        size |= {label: max(length, size.get(label, 1)) for label, length in zip(labels, shape)}
    held, *factors = (set(labels) - {None} for labels in axes.inputs)
    total = 0
    for count, factor in enumerate(factors, 1):
        held |= factor
        if factor and not held.isdisjoint(axes.summed):  # a bias or a scale is no work to speak of
            total += 2 * math.prod(size.get(label, 1) for label in held)
        held &= set(range(axes.rank)).union(*factors[count:])
    return total


def convolution(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return 2 * math.prod(result) * math.prod(inputs[3 if len(inputs) > 4 else 1][1:])  # QLinearConv has scales between


def transposed_convolution(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return convolution(inputs, inputs[0], attrs)


def channels_last_convolution(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return 2 * math.prod(result[:-1]) * math.prod(inputs[1]) * (9 if attrs.get("form") == "winograd" else 16) // 16


def packed_product(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return 2 * math.prod(result) * inputs[0][-1] * math.prod(attrs.get("kernel_shape", ())) // attrs.get("group", 1)


def attention(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    """Of every query with every key, whatever a mask hides."""
    q, k, v = inputs[:3]
    return 2 * math.prod(q) * k[-2] * (k[-1] + v[-1]) // k[-1]


def cached_attention(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    q, k, v, _, past = (*inputs, (), ())[:5]
    return attention([q, (k[-2] + (past[-2] if past else 0), k[-1]), v], result, attrs)


def attention_gradient(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return attention(inputs[2:], result, attrs) * 5 // 2  # it makes the scores again


def recurrence(inputs: Sequence[Shape], result: Shape, attrs: Mapping[str, Any]) -> int:
    return 2 * math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
