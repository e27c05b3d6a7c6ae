"""The geometry that convolutions and pools share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.context import Array
from .numerics import MAX_HOST_LENGTH, along, chosen

_PADS_TO_SAME_SIZE = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
# Up to here a kernel written out tap by tap compiles quickly, and XLA fuses it into one loop.
_MAX_UNROLLED_TAPS = 49


@dataclass(frozen=True)
class Window:
    """A sliding window over spatial axes, with ONNX's defaults and `auto_pad` resolved."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def over(
        cls,
        sizes: Sequence[int],
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> "Window":
        rank = len(sizes)
        strides, dilations = tuple(strides or [1] * rank), tuple(dilations or [1] * rank)
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        if not len(kernel_shape) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ValueError(f"the kernel, strides, dilations and pads must each describe {rank} spatial axes")
        if min((*kernel_shape, *strides, *dilations), default=1) < 1:
            raise ValueError("the kernel's sizes, strides and dilations must be positive")
        padding = tuple(zip(pads[:rank], pads[rank:]))
        if chosen("auto_pad", auto_pad or "NOTSET", _PADS_TO_SAME_SIZE):
            totals = [
                max((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
                for size, kernel, stride, dilation in zip(sizes, kernel_shape, strides, dilations)
            ]
            padding = tuple(halves(total, auto_pad) for total in totals)
        return cls(tuple(kernel_shape), strides, dilations, padding)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.shape, self.dilations)]

    @property
    def is_small(self) -> bool:
        return math.prod(self.shape) <= _MAX_UNROLLED_TAPS

    def views(self, x: Array, fill: float) -> dict[tuple[int, ...], Array]:
        """For each tap of the kernel, in order, the element of `x` that it reads in every window."""
        padded = jax.lax.pad(x, np.array(fill, x.dtype), [(0, 0, 0)] * 2 + [(*ends, 0) for ends in self.padding])
        lengths = np.maximum((np.array(self.output_sizes(x.shape[2:])) - 1) * self.strides + 1, 0)
        starts = {tap: np.multiply(tap, self.dilations) for tap in np.ndindex(self.shape)}
        return {
            tap: jax.lax.slice(padded, (0, 0, *start), (*x.shape[:2], *(start + lengths)), (1, 1, *self.strides))
            for tap, start in starts.items()
        }

    def output_sizes(self, sizes: Sequence[int]) -> list[int]:
        return [
            max((size + low + high - span) // stride + 1, 0)
            for size, span, stride, (low, high) in zip(sizes, self.spans, self.strides, self.padding)
        ]

    def rounded_up(self, sizes: Sequence[int]) -> "Window":
        """This window with the padding that `ceil_mode` adds. No window starts in the padding at the end."""
        padding = []
        for size, span, stride, (low, high) in zip(sizes, self.spans, self.strides, self.padding):
            last = min(-(-(size + low + high - span) // stride), (size + low - 1) // stride) * stride
            padding.append((low, max(last + span - size - low, 0)))
        return replace(self, padding=tuple(padding))

    def taps_within(self, sizes: Sequence[int], axis: int, start: int, stop: int) -> Array:
        """For each window along a spatial axis, how many of its taps read a position in `range(start, stop)`."""
        count, dilation = self.output_sizes(sizes)[axis], self.dilations[axis]
        xp: Any = np if count <= MAX_HOST_LENGTH else jnp
        first = xp.arange(count) * self.strides[axis] - self.padding[axis][0]
        before, until = ((-((first - edge) // dilation)).clip(0, self.shape[axis]) for edge in (start, stop))
        return until - before

    def taps(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """For each axis, the input positions that the windows read, as [window, tap]. Padding lies out of range."""
        return [
            np.add.outer(np.arange(count) * stride - low, np.arange(kernel) * dilation)
            for count, kernel, stride, dilation, (low, _) in zip(
                self.output_sizes(sizes), self.shape, self.strides, self.dilations, self.padding
            )
        ]

    def positions(self, sizes: Sequence[int]) -> list[np.ndarray]:
        """The same positions, shaped to broadcast to [*kernel, *windows]."""
        rank = len(sizes)
        return [
            along(taps.T.reshape(taps.shape[1], *[1] * (rank - 1), len(taps)), axis, rank)
            for axis, taps in enumerate(self.taps(sizes))
        ]


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding split between the two ends of an axis. SAME_UPPER puts the odd one at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
