"""The host's own work for a training step on an H100, and the executables that a run needs there. It needs no card."""

import argparse
import cProfile
import pstats
import statistics
import time
from collections.abc import Hashable
from typing import Any

import numpy as np

import suture
from suture.runtime.compile.cards import find_card
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device, target_for
from suture.runtime.dispatch.executor import Executor
from suture.runtime.training import trainer as trainers

from . import graphs
from .workloads import sentence_pairs


class _Report(np.ndarray):
    def copy_to_host_async(self) -> None:
        pass


class _IdleCard(Executor):
    """Plans and checks as for an H100, and compiles and runs no step."""

    def __init__(self, precision: str) -> None:
        super().__init__(Compiler(choose_device("cpu"), target_for(find_card("h100").device, precision)))
        self.runs_ahead, self.keys = True, set[Hashable]()

    def launch(self, key: Hashable, function: Any, *arguments: Any, donate: Any = ()) -> Any:
        self.keys.add(key)
        report = np.ones(2).view(_Report)
        return *arguments[:2], report[:1].reshape(()), report, None


def _idle_trainer(model: Any, precision: str) -> tuple[suture.Trainer, _IdleCard]:
    card, real = _IdleCard(precision), trainers.executor_for
    trainers.executor_for = lambda options: card
    try:
        return suture.Trainer(model), card
    finally:
        trainers.executor_for = real


def mrpc_like(count: int) -> suture.Dataset:
    return suture.Dataset(*sentence_pairs(np.random.default_rng(0), count))


def chosen_programs(model: Any, data: suture.Dataset, batch_size: int, epochs: int, precision: str) -> int:
    """How many executables `fit` would compile."""
    trainer, card = _idle_trainer(model, precision)
    suture.fit(trainer, data, batch_size=batch_size, epochs=epochs, progress=False)
    return len(card.keys)


def host_work(model: Any) -> tuple[float, float]:
    """The median seconds and the mean Python calls of a step on 64 fresh masks, less the launch itself."""
    trainer, _ = _idle_trainer(model, "bfloat16")
    batches, seconds, profile = list(mrpc_like(64 * 120).batches(64)), [], cProfile.Profile()
    trainer.expect(batches)
    for batch in batches[:100]:
        started = time.perf_counter()
        trainer.step(*batch)
        seconds.append(time.perf_counter() - started)
    for batch in batches[100:]:
        profile.runcall(trainer.step, *batch)
    return statistics.median(seconds), pstats.Stats(profile).total_calls / len(batches[100:])  # type: ignore[attr-defined]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("model", nargs="?", help="an export of RoBERTa-base, in place of the one built here")
    model = parser.parse_args().model or graphs.roberta()
    seconds, calls = host_work(model)
    print(f"a step on 64 fresh masks: {seconds * 1000:.2f} ms and {calls:.0f} Python calls")
    for size, precision in ((8, "bfloat16"), (8, "float32"), (64, "bfloat16")):
        count = chosen_programs(model, mrpc_like(3668), size, 3, precision)
        print(f"three epochs at batch {size} in {precision}: {count} executables")


if __name__ == "__main__":
    main()
