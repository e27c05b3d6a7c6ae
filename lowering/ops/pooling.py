"""Pools."""

from typing import Any

import jax
import numpy as np

from ..context import Array
from ..registry import lowers
from .reductions import lowest
from .windows import Window


@lowers("MaxPool")
def max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Array:
    window = Window.over(x.shape[2:], **geometry)
    return jax.lax.reduce_window(
        x,
        np.array(lowest(x.dtype), x.dtype),
        jax.lax.max,
        (1, 1, *window.shape),
        (1, 1, *window.strides),
        ((0, 0), (0, 0), *window.padding),
        window_dilation=(1, 1, *window.dilations),
    )


@lowers("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)
