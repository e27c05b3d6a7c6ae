"""Static quantization by onnxruntime's tool."""

from pathlib import Path
from typing import Any

from onnxruntime import quantization


def in_qdq(original: Path, result: Path, calibration: dict[str, Any], **options: Any) -> Path:
    batches = iter([calibration])
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    quantization.quantize_static(original, result, reader, per_channel=True, **options)
    return result
