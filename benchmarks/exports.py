"""The first call and the steady time of files that other tools exported, beside onnxruntime's."""

import os
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import suture

from . import exported

CASES = [
    ("MiniLM 1 x 16", exported.minilm, 1, 16),
    ("MiniLM 8 x 128", exported.minilm, 8, 128),
    ("MiniLM int8 1 x 16", exported.quantized_minilm, 1, 16),
    ("MiniLM int8 8 x 128", exported.quantized_minilm, 8, 128),
    ("RoBERTa fused 2 x 128", exported.optimized_roberta, 2, 128),
    ("ViT-base 1 x 224", exported.vit, 1, 224),
]


def measure(load: Callable[[str], Any], path: Path, batch: int, length: int) -> tuple[float, float, np.ndarray]:
    """The seconds to load and run once, the least seconds of a later run, and the first output."""
    started = time.perf_counter()
    session = load(str(path))
    feed = exported.sample_feed(session, batch, length)
    output = session.run(None, feed)[0]
    first = time.perf_counter() - started
    return first, min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=8)), output


def main() -> None:
    print(f"{'':24}{'load and first call, s':>26}{'steady, ms':>26}")
    print(" " * 24 + "".join(f"{title:>13}" for title in [*("suture", "onnxruntime") * 2, "difference"]))
    for name, build, *size in CASES:
        ours, theirs = (measure(load, build(), *size) for load in (suture.compile, onnxruntime.InferenceSession))
        error = np.linalg.norm(ours[2] - theirs[2]) / np.linalg.norm(theirs[2])
        print(f"{name:24}{ours[0]:13.2f}{theirs[0]:13.2f}{ours[1] * 1e3:13.1f}{theirs[1] * 1e3:13.1f}{error:13.1e}")


if __name__ == "__main__":
    main()
