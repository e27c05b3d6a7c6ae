"""Conversions between element types."""

from typing import Any

from ...graph import dtypes
from ..context import Array
from ..registry import lowers


@lowers("Cast")
def cast(xp: Any, x: Array, *, to: int, saturate: int = 1) -> Array:
    return x.astype(dtypes.from_onnx(to))


@lowers("CastLike", hints=["x"])
def cast_like(x: Array, other: Array, *, saturate: int = 1) -> Array:
    return x.astype(other.dtype)
