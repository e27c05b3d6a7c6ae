"""Times models with and without a stream plan, on the GPU if there is one."""

import argparse
import functools
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import suture

from . import graphs

ONE_STREAM = "simplify,assign-streams{max_streams=1}"
# Each variant's pipeline and XLA flags. The last lets a CUDA graph overlap kernels with no plan at all.
VARIANTS = {
    "one stream": (ONE_STREAM, ""),
    "default": ("simplify", ""),
    "xla concurrent": (ONE_STREAM, "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"),
}


def _workloads(pipeline: str, quick: bool) -> dict[str, Callable[[], Callable[[], Any]]]:
    import jax
    import optax

    def inception(batch: int) -> Callable[[], Any]:
        session = suture.compile(graphs.inception(1 if quick else 9), pipeline=pipeline)
        images = jax.device_put(np.ones((batch, 256, 28, 28), np.float32), session.device)
        return functools.partial(session, {"pixel_values": images})

    def roberta_step() -> Callable[[], Any]:
        model = graphs.roberta(4, vocabulary=1000)
        trainer = suture.Trainer(model, loss="cross_entropy", optimizer=optax.adamw(2e-5), pipeline=pipeline)
        ids = np.ones((8, 128), np.int64)
        return functools.partial(trainer.step, {"input_ids": ids, "attention_mask": ids}, np.zeros(8, np.int64))

    small = {"inception, batch 1": lambda: inception(1)}
    return small if quick else {**small, "inception, batch 32": lambda: inception(32), "roberta step": roberta_step}


def _measure(variant: str, quick: bool, output: Path | None) -> dict[str, float]:
    pipeline, flags = VARIANTS[variant]
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    from suture.runtime.devices import choose_device

    device, seconds = choose_device(None), {}
    for name, prepare in _workloads(pipeline, quick).items():
        seconds[name] = _best_seconds(prepare(), 50 if device.platform == "gpu" else 1)
        if output:
            record = {"workload": name, "variant": variant, "device": device.device_kind, "seconds": seconds[name]}
            with open(output, "a") as file:
                print(json.dumps(record), file=file)
    return seconds


def _best_seconds(run: Callable[[], Any], calls: int) -> float:
    import jax

    rounds = []
    for _ in range(4):  # the first compiles
        started = time.perf_counter()
        jax.block_until_ready([run() for _ in range(calls)])
        rounds.append((time.perf_counter() - started) / calls)
    return min(rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streams", description=__doc__)
    parser.add_argument("--output", type=Path, help="a file that gets one JSON line for each result, as it comes")
    parser.add_argument("--quick", action="store_true", help="one small model, as a rehearsal")
    arguments = parser.parse_args()
    baseline: dict[str, float] = {}
    for variant in VARIANTS:
        # XLA reads its flags once in a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds = pool.submit(_measure, variant, arguments.quick, arguments.output).result()
        baseline = baseline or seconds
        for name, each in seconds.items():
            print(f"{name:<22}{variant:<16}{each * 1000:9.3f} ms{baseline[name] / each:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
