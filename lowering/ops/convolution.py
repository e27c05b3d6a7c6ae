"""Convolutions."""

from typing import Any

import jax

from ..context import Array
from ..registry import lowers
from .windows import Window


def per_channel(values: Array, like: Array) -> Array:
    """`values`, shaped to broadcast along axis 1 of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 2))


@lowers("Conv")
def conv(x: Array, w: Array, bias: Array = None, *, group: int = 1, kernel_shape: Any = None, **geometry: Any) -> Array:
    window = Window.over(x.shape[2:], w.shape[2:], **geometry)
    y = jax.lax.conv_general_dilated(
        x, w, window.strides, window.padding, rhs_dilation=window.dilations, feature_group_count=group
    )
    return y if bias is None else y + per_channel(bias, y)
