"""`suture bench`."""

import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

from .options import DeviceName, Inputs, Json, ModelPath, Precision, Shapes, parse_shapes
from .progress import working


def bench(
    model: ModelPath,
    inputs: Inputs = None,
    shape: Shapes = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each runtime.")] = 3,
    device: DeviceName = None,
    precision: Precision = "float32",
    as_json: Json = False,
) -> None:
    """Time inference on your model, beside onnxruntime's CPU provider if that is installed.

    Without --inputs, floats are random and integers are ones. Real inputs tell more: padding is skipped.

    \b
    Example:
      suture bench model.onnx --shape batch=8 --shape sequence=128
    """
    from ..graph.io.loading import load
    from ..peer import onnxruntime_runner
    from ..runtime.data.arrays import read_arrays
    from ..runtime.session import Session

    loaded = load(model)
    feed = read_arrays(inputs) if inputs else _sample_inputs(loaded, parse_shapes(shape))

    def start_suture() -> Callable[[Any], Any]:
        session = Session(loaded, device=device, precision=precision)
        return lambda feed: session.run(None, feed)

    runtimes = {"suture": start_suture}
    if importlib.util.find_spec("onnxruntime"):
        runtimes["onnxruntime"] = lambda: onnxruntime_runner(loaded, optimize=True)
    results = {}
    for name, start in runtimes.items():
        with working(f"Timing {name}"):
            results[name] = times = _time(start, feed, seconds)
        if not as_json:
            first, median = times["first_call_seconds"], times["median_seconds"] * 1000
            typer.echo(f"{name:12} first call {first:6.2f} s, then {median:9.3f} ms (median of {times['runs']})")
    if as_json:
        typer.echo(json.dumps(results))


def _time(start: Callable[[], Callable[[Any], Any]], feed: Any, seconds: float) -> dict[str, float]:
    started = time.perf_counter()
    run = start()
    run(feed)
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < seconds:
        run(feed)
        marks.append(time.perf_counter())
    median = statistics.median(after - before for before, after in zip(marks, marks[1:]))  # noqa: RUF007
    return {"first_call_seconds": marks[0] - started, "median_seconds": median, "runs": len(marks) - 1}


def _sample_inputs(model: Any, shapes: dict[str, list[int]]) -> dict[str, Any]:
    import numpy as np

    from ..graph.dtypes import is_float
    from ..runtime.compile.shapes import abstract_inputs

    rng = np.random.default_rng(0)
    return {
        name: (rng.standard_normal(spec.shape) if is_float(spec.dtype) else np.ones(spec.shape)).astype(spec.dtype)
        for name, spec in abstract_inputs(model, shapes).items()
    }
