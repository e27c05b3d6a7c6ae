"""Estimates the GPU benchmark's rows for an H100, by compiling them for one. It needs no card, and measures nothing."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import suture
from suture.runtime.compile.report import CompileReport

from .preparation import model_file
from .workloads import GPU_WORKLOADS, Workload

TEXT, IMAGES = {"input_ids": (8, 128)}, {"pixel_values": (8, 3, 224, 224)}


def compiled(model: Any, shapes: Any, train: bool, **options: Any) -> CompileReport:
    return suture.compile_for(model, "h100", shapes, **({"loss": "cross_entropy"} if train else {}), **options)


def estimate(workload: Workload, model: Path) -> str:
    """A row of the table, for an executable that just fits the first batch."""
    inputs, labels = next(workload.batches())
    example = {"labels": labels} if workload.trains else {}
    report = compiled(model, inputs, workload.trains, precision=workload.precision, **example)
    parts = ", ".join(f"{kind} {ms:.1f}" for kind, ms in report.estimated_ms_by_kind.items())
    return f"| {workload.title} | {report.estimated_ms:.2f} | {parts} | {report.launches} | {report.peak_bytes >> 20} |"


def main() -> None:
    rows = [name for name, workload in GPU_WORKLOADS.items() if not (workload.epochs or workload.new_tokens)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(rows)}")
    chosen = [GPU_WORKLOADS[name] for name in parser.parse_args().rows or rows]
    print("| work | estimated ms | of which | launches | peak MiB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        for workload in chosen:
            print(estimate(workload, model_file(workload.model, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
