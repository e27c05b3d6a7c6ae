"""Attributes for which ONNX infers another shape than the op computes, restated so that it infers the right one."""

from collections.abc import Callable
from typing import Any

Attributes = dict[str, Any]


def _pool(ceil_mode: int = 0, **attrs: Any) -> Attributes:
    """ONNX counts a last window that starts in the padding. Rounding up is the same as more padding at the end."""
    auto_pad, kernel = attrs.get("auto_pad", ""), attrs["kernel_shape"]
    if not ceil_mode or auto_pad.startswith("SAME"):
        return attrs
    rank = len(kernel)
    pads = (auto_pad != "VALID" and attrs.get("pads")) or [0] * 2 * rank
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    ends = [
        min(end + stride - 1, (size - 1) * dilation)
        for end, stride, size, dilation in zip(pads[rank:], strides, kernel, dilations)
    ]
    return attrs | {"auto_pad": "NOTSET", "pads": [*pads[:rank], *ends]}


def _conv_transpose(**attrs: Any) -> Attributes:
    if attrs.get("auto_pad", "").startswith("SAME"):
        attrs.pop("output_padding", None)
    return attrs


def _stft(onesided: int = 1) -> Attributes:
    return {"onesided": onesided}  # before 1.24, inference takes the default for 0


RESTATED: dict[str, Callable[..., Attributes]] = {
    "AveragePool": _pool,
    "ConvTranspose": _conv_transpose,
    "LpPool": _pool,
    "MaxPool": _pool,
    "STFT": _stft,
}
