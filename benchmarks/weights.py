"""What twenty RoBERTa-base sessions with different heads cost, and how soon each further one is ready.

Each variant is a whole file of its own, as separate exports would be. "Ready" is from the path to the first result,
at 1 x 16 tokens, with the files in the page cache. Each runtime is measured in a fresh process.
"""

import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import suture

FEED = {"input_ids": np.arange(5, 21).reshape(1, 16), "attention_mask": np.ones((1, 16), np.int64)}
PEER_SESSIONS = 4  # each holds all of its weights


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def write_variants(source: Path, folder: Path, count: int) -> list[Path]:
    paths = [folder / f"variant-{index}.onnx" for index in range(count)]
    for index, path in enumerate(paths):
        model, rng = suture.load(source), np.random.default_rng(index)
        head = [tensor for name, tensor in model.initializers.items() if "classifier" in name]
        assert len(head) == 4, "expected two layers in the head"
        for tensor in head:
            tensor.values = rng.standard_normal(tensor.shape, np.float32) * 0.02
        suture.save(model, path)
    return paths


def read_into_cache(path: Path) -> None:
    """Twenty variants are 10 GB, of which the system may have dropped the earlier ones."""
    for file in (path, path.with_name(f"{path.name}.data")):
        if file.exists():
            with open(file, "rb") as source, open(os.devnull, "wb") as sink:
                shutil.copyfileobj(source, sink)


def open_session(runtime: str, path: Path) -> Any:
    if runtime == "suture":
        return suture.compile(path, device="cpu")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or idle sessions slow the next one
    if runtime == "onnxruntime, unoptimized":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def measure(runtime: str, paths: list[Path]) -> tuple[list[float], list[float], list[np.ndarray]]:
    """The seconds to each session's first result, the resident memory after it, and the result."""
    sessions, seconds, megabytes, results = [], [], [], []
    for path in paths:
        read_into_cache(path)
        started = time.perf_counter()
        sessions.append(open_session(runtime, path))
        results.append(sessions[-1].run(None, FEED)[0])
        seconds.append(time.perf_counter() - started)
        megabytes.append(resident_megabytes())
    return seconds, megabytes, results


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(sessions: int = 20, exporter: Annotated[str, typer.Option(help="dynamo or torchscript.")] = "dynamo") -> None:
    from .models import export

    source = export("roberta", exporter, pretrained=True)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_variants(source, Path(folder), sessions)
        rows = {"suture": in_fresh_process(measure, "suture", paths)}
        for peer in ("onnxruntime", "onnxruntime, unoptimized"):
            rows[peer] = in_fresh_process(measure, peer, paths[:PEER_SESSIONS])
    ours = statistics.median(rows["suture"][0][1:])
    print(f"{'':26}sessions  first s  further s  against suture  MB for one  MB for all  ratio")
    for runtime, (seconds, megabytes, results) in rows.items():
        np.testing.assert_allclose(results[:PEER_SESSIONS], rows["suture"][2][:PEER_SESSIONS], atol=1e-4)
        further = statistics.median(seconds[1:])
        print(
            f"{runtime:26}{len(seconds):8}{seconds[0]:9.2f}{further:11.3f}{further / ours:15.1f}x"
            f"{megabytes[0]:12.0f}{megabytes[-1]:12.0f}{megabytes[-1] / megabytes[0]:7.2f}"
        )


if __name__ == "__main__":
    typer.run(main)
