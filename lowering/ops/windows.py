"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass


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
        padding = tuple(zip(pads[:rank], pads[rank:]))
        if auto_pad.startswith("SAME"):
            totals = [
                max((-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
                for size, kernel, stride, dilation in zip(sizes, kernel_shape, strides, dilations)
            ]
            padding = tuple(halves(total, auto_pad) for total in totals)
        return cls(tuple(kernel_shape), strides, dilations, padding)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.shape, self.dilations)]


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding split between the two ends of an axis. SAME_UPPER puts the odd one at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
