"""Times one contender on one workload. Each runs in a process of its own, which makes its peak memory its own too."""

import itertools
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .workloads import WORKLOADS, Batch, Workload, trimmed

LEARNING_RATE, WEIGHT_DECAY = 2e-5, 0.01
CHECKED_STEPS = 2


@dataclass(frozen=True)
class Job:
    workload: str
    contender: str
    model: Path
    device: str
    pairs: Path | None
    steps: int
    expected: list[np.ndarray] | None


@dataclass(frozen=True)
class Result:
    """`seconds` is the mean of the steps that compiled nothing; `all_seconds` sums all `steps` from the start."""

    first_results: list[np.ndarray]
    seconds: float
    first_step_seconds: float
    all_seconds: float
    steps: int
    compiles: int
    peak_bytes: int


@dataclass
class Contender:
    step: Callable[[Batch], np.ndarray]
    compiles: Callable[[], int] = lambda: 0
    device_bytes: Callable[[], int] = lambda: 0


def measure(job: Job) -> Result:
    workload = WORKLOADS[job.workload]
    start = _PREPARE[job.contender](job, workload)
    started = time.perf_counter()
    contender = start()
    durations, steady, results = [time.perf_counter() - started], [], []
    for batch in itertools.islice(workload.batches(job.pairs), CHECKED_STEPS + job.steps):
        batch = trimmed(batch) if workload.peer_trims_padding and job.contender != "suture" else batch
        compiles, started = contender.compiles(), time.perf_counter()
        result = contender.step(batch)
        durations.append(time.perf_counter() - started)
        if len(results) < CHECKED_STEPS:
            results.append(result)
            _check(job, results)
        elif contender.compiles() == compiles:
            steady.append(durations[-1])
    peak = contender.device_bytes() if job.device == "gpu" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    mean = statistics.fmean(steady or durations[-1:])
    return Result(results, mean, sum(durations[:2]), sum(durations), len(durations) - 1, contender.compiles(), peak)


def _check(job: Job, results: list[np.ndarray]) -> None:
    if job.expected is not None:
        found, expected = results[-1], job.expected[len(results) - 1]
        if not np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected):
            raise AssertionError(f"{job.contender} disagrees on {job.workload}: {found} for {expected}")


def _inference(session: Any, workload: Workload) -> Callable[[Batch], np.ndarray]:
    if not workload.new_tokens:
        return lambda batch: session.run(None, batch[0])[0]
    from .exported import generate

    return lambda batch: np.fromiter(generate(session, batch[0]["input_ids"][0]), int, workload.new_tokens)


# Each of these does its imports and returns the part that counts toward the first step.
def _suture(job: Job, workload: Workload) -> Callable[[], Contender]:
    import jax
    import optax

    from suture import Trainer, compile

    def device_bytes() -> int:
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]

    def start() -> Contender:
        if not workload.trains:
            session = compile(job.model, device=job.device)
            return Contender(_inference(session, workload), lambda: session.compile_count, device_bytes)
        trainer = Trainer(
            job.model,
            loss="cross_entropy",
            optimizer=optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY),
            trainable=["*.lora_*"] if workload.model == "smollm2" else ["*"],
            device=job.device,
        )
        return Contender(lambda batch: np.asarray(trainer.step(*batch)), lambda: trainer.compile_count, device_bytes)

    return start


def _onnxruntime(job: Job, workload: Workload) -> Callable[[], Contender]:
    import onnxruntime

    def start() -> Contender:
        provider = "CUDAExecutionProvider" if job.device == "gpu" else "CPUExecutionProvider"
        session = onnxruntime.InferenceSession(
            job.model, providers=[(provider, {"use_tf32": 0} if job.device == "gpu" else {})]
        )
        return Contender(_inference(session, workload))

    return start


def _torch(job: Job, workload: Workload) -> Callable[[], Contender]:
    import torch
    from torch._dynamo.utils import counters

    from . import models

    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    device = "cuda" if job.device == "gpu" else "cpu"
    module = models.fold_batch_norms(models.build(workload.model, pretrained=False))
    if workload.model == "smollm2":
        models.add_adapters(module, np.load(job.model.with_suffix(".npz")))
    module = module.to(device, memory_format=torch.channels_last)

    def tensor(array: np.ndarray) -> torch.Tensor:
        value = torch.from_numpy(array).to(device)
        return value.contiguous(memory_format=torch.channels_last) if value.ndim == 4 else value

    def loss(labels: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(module(*inputs).flatten(0, -2), labels.flatten())

    def start() -> Contender:
        forward: Any = loss if workload.trains else module
        if job.contender == "torch-compile":
            dynamic = workload.peer_trims_padding and device == "cpu"
            forward = torch.compile(
                forward, mode="reduce-overhead" if device == "cuda" else None, dynamic=dynamic or None
            )
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

        def train(batch: Batch) -> np.ndarray:
            value = forward(tensor(batch[1]), *map(tensor, batch[0].values()))
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            return value.detach().cpu().numpy()

        @torch.inference_mode()
        def run(batch: Batch) -> np.ndarray:
            return forward(*map(tensor, batch[0].values())).cpu().numpy()

        step = train if workload.trains else run
        return Contender(step, lambda: counters["stats"]["unique_graphs"], torch.cuda.max_memory_allocated)

    return start


_PREPARE = {"suture": _suture, "onnxruntime": _onnxruntime, "torch-eager": _torch, "torch-compile": _torch}
