"""onnxruntime, for the tools that compare with it. Nothing else needs it installed."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .graph import Model
from .graph.errors import OptionError, SutureError
from .graph.io.saving import save


def onnxruntime_runner(model: Model, *, optimize: bool) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function from inputs to outputs, by name, on onnxruntime's CPU provider."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise OptionError("comparing needs onnxruntime: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        save(model, path := Path(folder, "model.onnx"))
        session = _guarded(onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, _guarded(session.run, None, dict(inputs))))


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # its errors have no common base
        raise SutureError(f"onnxruntime cannot run the model: {error}") from None
