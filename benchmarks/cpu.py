"""Narrow types and small calls on a CPU, beside onnxruntime, OpenVINO and PyTorch. It prints a Markdown table."""

import argparse
import functools
import gc
import importlib.util
import itertools
import os
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from suture.graph.processor import host_processor

from .contenders import PREPARE, Contender, Job
from .export_cache import cached, shipped
from .workloads import WORKLOADS, Batch, Workload, sentence_pairs, trimmed

_BATCHES, _ROUNDS = 4, 3
_FORESEEN_STEPS = 500
_FLOAT, _HALF = "float32", "bfloat16"


@dataclass(frozen=True)
class Row:
    """Each peer is a contender and its precision. The first gives the outputs that errors are measured from."""

    workload: Workload
    peers: tuple[tuple[str, str], ...]


def _row(title: str, like: str, *peers: tuple[str, str], **changes: object) -> Row:
    return Row(replace(WORKLOADS[like], title=title, **changes), peers or (("onnxruntime", _FLOAT),))


def _speech(rng: np.random.Generator, batch: int) -> Batch:
    sound, state = rng.standard_normal((batch, 576), np.float32), np.zeros((2, batch, 128), np.float32)
    return {"input": sound, "state": state, "sr": np.array(16000)}, np.zeros(batch)


def _narrow(title: str, like: str, **changes: object) -> Row:
    return _row(f"{title}, bfloat16", like, ("onnxruntime", _FLOAT), ("openvino", _HALF), precision=_HALF, **changes)


_FULL = {"draw": WORKLOADS["roberta-step-full"].draw}
ROWS = {
    "minilm": _row("MiniLM, 1 x 16", "minilm-run"),
    "silero": _row("Silero VAD, one chunk", "minilm-run", model="silero", draw=_speech),
    "resnet": _row("ResNet-50, 4 images", "resnet50-run"),
    "resnet-16": _narrow("ResNet-50, 4 images", "resnet50-run"),
    "roberta": _row("RoBERTa-base, 8 x 128", "roberta-run", **_FULL),
    "roberta-16": _narrow("RoBERTa-base, 8 x 128", "roberta-run", **_FULL),
    "padded-16": _narrow("RoBERTa-base, 8 pairs padded to 128", "roberta-run"),
    "minilm-8": _row("MiniLM, 8 x 128, int8", "roberta-run", model="minilm-int8", **_FULL),
    "minilm-padded-8": _row("MiniLM, 8 pairs padded to 128, int8", "roberta-run", model="minilm-int8"),
    "roberta-8": _row("RoBERTa-base, 8 x 128, int8", "roberta-run", model="roberta-int8", **_FULL),
    "padded-8": _row("RoBERTa-base, 8 pairs padded to 128, int8", "roberta-run", model="roberta-int8"),
    "mobilenet": _row("MobileNetV2, 4 images", "resnet50-run", model="mobilenet"),
    "mobilenet-8": _row("MobileNetV2, 4 images, int8", "resnet50-run", model="mobilenet-qdq"),
    "resnet-8": _row("ResNet-50, 4 images, int8", "resnet50-run", model="resnet50-qdq"),
    "resnext": _row("ResNeXt-50, 4 images", "resnet50-run", model="resnext"),
    "resnext-16": _narrow("ResNeXt-50, 4 images", "resnet50-run", model="resnext"),
    "distilbert-16": _narrow("DistilBERT, 8 x 128", "roberta-run", model="distilbert", **_FULL),
    "distilbert-padded-16": _narrow("DistilBERT, 8 pairs padded to 128", "roberta-run", model="distilbert"),
    "distilbert-8": _row("DistilBERT, 8 x 128, int8", "roberta-run", model="distilbert-int8", **_FULL),
    "distilbert-padded-8": _row("DistilBERT, 8 pairs padded to 128, int8", "roberta-run", model="distilbert-int8"),
    "step-16": _row(
        "RoBERTa-base step, 8 pairs, bfloat16; PyTorch padding to the longest",
        "roberta-step-trimmed",
        ("torch-eager", _HALF if host_processor().has_bfloat16 else _FLOAT),  # it would emulate bfloat16, slowly
        precision=_HALF,
        draw=sentence_pairs,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--models", type=Path, help="a folder whose NAME.onnx files take the place of the cached ones")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each contender, at least")
    parser.add_argument("--prepare", action="store_true", help="only make and cache the models")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)!r}")
    os.environ.update(SUTURE_CACHE="off", ORT_DISABLE_TELEMETRY="1")
    print("| work | Suture, ms | peers, ms | ratios | errors: Suture, OpenVINO |\n| --- | --- | --- | --- | --- |")
    for row in (ROWS[name] for name in arguments.rows or ROWS):
        path = _model(row.workload.model, arguments.models)
        if not arguments.prepare:
            print(_measure(row, path, arguments.seconds), flush=True)


def _model(name: str, folder: Path | None) -> Path:
    if folder and (folder / f"{name}.onnx").exists():
        return folder / f"{name}.onnx"
    if name.endswith("-int8"):
        from onnxruntime.quantization import quantize_dynamic

        return cached(f"{name}-random", lambda path: quantize_dynamic(_model(name[:-5], folder), path))
    if name.endswith("-qdq"):
        from .quantizing import in_qdq

        feed = next(WORKLOADS["resnet50-run"].batches())[0]
        # With all 8 bits of its weights, onnxruntime's sums saturate on AVX2.
        return cached(f"{name}-random", lambda path: in_qdq(_model(name[:-4], folder), path, feed, reduce_range=True))
    if name == "silero":
        return shipped("silero-vad==6.3", "silero_vad.onnx")
    from .models import export

    return export(name, "torchscript", pretrained=False)


@functools.lru_cache(4)
def _start(name: str, precision: str, path: Path, model: str, trains: bool) -> Contender:
    workload = replace(WORKLOADS["roberta-step" if trains else "roberta-run"], model=model, precision=precision)
    return PREPARE[name](Job(workload, name, path, "cpu", None, 0, None), workload)()


def _measure(row: Row, path: Path, seconds: float) -> str:
    """Contenders take turns, on the same batches. A time is the mean over those batches of each one's median."""
    workload = row.workload
    peers = [peer for peer in row.peers if peer[0] != "openvino" or importlib.util.find_spec("openvino")]
    batches = list(itertools.islice(workload.batches(), _BATCHES if workload.draw is sentence_pairs else 1))
    # On one core, processor time is the time that an idle machine would take.
    clock = time.process_time if len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    runs, outputs = {}, {}
    gc.collect()
    for name, precision in [("suture", workload.precision), *peers]:
        start = _start.__wrapped__ if name == "suture" else _start  # a session chooses executables by its past calls
        contender = start(name, precision, path, workload.model, workload.trains)
        own = [trimmed(batch) if workload.peer_trims_padding and name != "suture" else batch for batch in batches]
        runs[name] = [lambda c=contender, batch=batch: c.read(c.step(batch)) for batch in own]
        outputs[name], *_ = [run() for run in runs[name]]
        if name == "suture" and workload.trains:  # a trainer would compile a tighter executable while it is timed
            contender.owner.expect(own, _FORESEEN_STEPS)
            [run() for run in runs[name]]
        elif name == "suture":
            contender.owner.wait()  # for any compile in the background
    times: dict[str, list[list[float]]] = {name: [[] for _ in batches] for name in runs}
    for _, name in itertools.product(range(1 if workload.trains else _ROUNDS), runs):
        time.sleep(0.05)  # the last contender's threads go on spinning for a while
        end = clock() + seconds / _ROUNDS
        while clock() < end:
            for run, found in zip(runs[name], times[name]):
                started = clock()
                run()
                found.append(clock() - started)
    own, *others = (1000 * statistics.fmean(map(statistics.median, each)) for each in times.values())
    expected = outputs[peers[0][0]]
    compared = [] if workload.trains else [name for name in ("suture", "openvino") if name in outputs]
    cells = (
        [workload.title],
        [_figure(own)],
        [f"{name} {_figure(ms)}" for (name, _), ms in zip(peers, others)],
        [f"{ms / own:.2f}x" for ms in others],
        [f"{np.linalg.norm(outputs[name] - expected) / np.linalg.norm(expected):.0e}" for name in compared],
    )
    return "| " + " | ".join(map(", ".join, cells)) + " |"


def _figure(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"


if __name__ == "__main__":
    main()
