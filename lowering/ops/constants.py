"""Ops that make a tensor from attributes and shapes."""

import math
from typing import Any

import numpy as np

from ...graph import Constant, dtypes
from ..registry import lowers
from ..tracing.context import Array, check_host_size
from .numerics import along, is_integer, widened


@lowers("Constant")
def constant(**attrs: Any) -> Array:
    return Constant.from_attributes(attrs).values


@lowers("ConstantOfShape", known=["shape"])
def constant_of_shape(xp: Any, shape: Array, *, value: Array = None) -> Array:
    return xp.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape.tolist())


@lowers("Range", known=["start", "limit", "delta"])
def range_(xp: Any, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, step = widened(start).reshape(()), widened(delta).reshape(())
    if step == 0:
        raise ValueError("delta is zero")
    span = limit.item() - start.item()
    count = -(-span // delta.item()) if is_integer(start) else math.ceil(span / delta.item())
    check_host_size(xp, count)
    return (first + xp.arange(max(count, 0), dtype=first.dtype) * step).astype(start.dtype)


@lowers("EyeLike")
def eye_like(xp: Any, x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return xp.eye(rows, columns, k, x.dtype if dtype is None else dtypes.from_onnx(dtype))


@lowers("OneHot", known=["depth"])
def one_hot(xp: Any, indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes = int(depth.item())
    check_host_size(xp, classes * indices.size)
    indices = xp.expand_dims(indices.astype(np.int64), axis)
    is_hot = xp.where(indices < 0, indices + classes, indices) == along(xp.arange(classes), axis, indices.ndim)
    return xp.where(is_hot, values[1:], values[:1])
