"""Ops that rearrange elements."""

from typing import Any

import numpy as np

from ....graph import Builder, Node, Tensor
from ..registry import Terms, gradient
from .common import reshape_like, zeros_like


@gradient("Identity", "Expand", operands=[0], broadcasts=True)
def identity(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *rest: Tensor) -> Terms:
    return lambda: dy


@gradient("Flatten", "Reshape", "Squeeze", "Unsqueeze", operands=[0])
def reshape(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *rest: Tensor, **attrs: Any) -> Terms:
    return lambda: reshape_like(b, dy, x)


@gradient("Transpose")
def transpose(b: Builder, dy: Tensor, y: Tensor, x: Tensor, *, perm: list[int] | None = None) -> Terms:
    return lambda: b.Transpose(dy, perm=perm and np.argsort(perm).tolist())


@gradient("Split", operands=[0])
def split(
    b: Builder, dy: Tensor, y: Tensor, *inputs: Tensor, node: Node, cotangents: list[Tensor | None], **attrs: Any
) -> Terms:
    parts = [cotangent or zeros_like(b, output) for cotangent, output in zip(cotangents, node.outputs)]
    return lambda: b.Concat(*parts, axis=attrs.get("axis", 0))
