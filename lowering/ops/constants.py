"""Ops that make a tensor from attributes and shapes."""

import math
from typing import Any

import numpy as np

from ...graph import Constant
from ..context import Array
from ..registry import lowers


@lowers("Constant")
def constant(**attrs: Any) -> Array:
    return Constant.from_attributes(attrs).values


@lowers("ConstantOfShape", known=["shape"])
def constant_of_shape(xp: Any, shape: Array, *, value: Array = None) -> Array:
    return xp.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape.tolist())


@lowers("Range", known=["start", "limit", "delta"])
def range_(xp: Any, start: Array, limit: Array, delta: Array) -> Array:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    return start.reshape(()) + xp.arange(count, dtype=start.dtype) * delta.reshape(())
