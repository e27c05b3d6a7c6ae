"""Suture beside PyTorch and onnxruntime, on a CPU. It needs no network."""

import argparse
import dataclasses
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from . import report
from .contenders import Job, measure
from .preparation import model_file
from .workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--output", type=Path, help="a file that gets one JSON line for each result, as it comes")
    parser.add_argument("--pairs", type=Path, help="MRPC's train.tsv, in place of random pairs of like lengths")
    parser.add_argument("--steps", type=int, help="how many steps to time")
    parser.add_argument("--quick", action="store_true", help="two small rows and no torch.compile, as a rehearsal")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(WORKLOADS):
        parser.error(f"there is no row {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SUTURE_CACHE="off", ORT_DISABLE_TELEMETRY="1")
        print(report.table(_run(arguments, Path(scratch))))


def _run(arguments: argparse.Namespace, scratch: Path) -> list[dict[str, Any]]:
    device, skipped = "cpu", {"torch-compile"} if arguments.quick else set()
    records = []
    for name in arguments.rows or (["minilm-step-full", "minilm-run"] if arguments.quick else WORKLOADS):
        workload, expected = WORKLOADS[name], None
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / name)  # neither compiler may start warm
        model = _in_new_process(model_file, workload.model, scratch)
        for contender in ("suture", *([peer for peer in workload.peers if peer not in skipped] or ["torch-eager"])):
            job = Job(workload, contender, model, device, arguments.pairs, arguments.steps or workload.steps, expected)
            result = dataclasses.asdict(_in_new_process(measure, job))
            first_results = result.pop("first_results")
            expected = expected or first_results
            records.append({"workload": name, "contender": contender, "device": device, **result})
            print(f"{name}, {contender}: {result['seconds'] * 1000:.1f} ms", flush=True)
            if arguments.output:
                with open(arguments.output, "a") as file:
                    print(json.dumps(records[-1]), file=file)
    return records


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
