"""Trains for some epochs, with progress, evaluation and checkpoints."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from rich import progress as bars
from rich.console import Console

from ...graph.errors import OptionError
from .checkpoint import CheckpointError, checkpoint_file, read_header
from .dataset import Batch, Dataset
from .interrupts import uninterrupted
from .metrics import MetricsFile
from .trainer import Trainer

_MAX_SAMPLED_STEPS = 2048
_MAX_SAMPLED_BYTES = 1 << 26


def count_steps(examples: int, batch_size: int, epochs: int = 1, drop_last: bool = False) -> int:
    """How many batches `fit` trains on, for the length of a schedule."""
    if batch_size < 1 or epochs < 1:
        raise OptionError(f"the batch size and the epochs must be at least 1; found {batch_size} and {epochs}")
    if drop_last and examples < batch_size:
        raise OptionError(f"there is no full batch of {batch_size} in {examples} examples")
    return epochs * (examples // batch_size if drop_last else math.ceil(examples / batch_size))


def fit(
    trainer: Trainer,
    data: Dataset,
    *,
    batch_size: int = 8,
    epochs: int = 1,
    max_steps: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    drop_last: bool = False,
    evaluate: Callable[[], Mapping[str, float]] | None = None,
    evaluate_every: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 500,
    settings: Mapping[str, Any] | None = None,
    metrics: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Trains from the trainer's `step_count` to the end of the last epoch. Returns the last loss and evaluation.

    Args:
        seed: With the epoch's number, decides the order of the examples.
        evaluate: Gives measures by name. It runs after each epoch, or every `evaluate_every` steps, and at the end.
        checkpoint: A folder that is saved to every `checkpoint_every` steps, at the end and on Ctrl-C. If it holds a
            checkpoint, the run goes on from there, and ends as it would have with no break.
        settings: Whatever else must be the same in a run that resumes, such as the learning rate.
        metrics: A file that gets one line of JSON for each step and each evaluation.

    Example:
        suture.fit(trainer, suture.Dataset({"x": x}, labels), batch_size=32, epochs=3, checkpoint="run")
    """
    per_epoch = count_steps(len(data), batch_size, 1, drop_last)
    total = min(count_steps(len(data), batch_size, epochs, drop_last), math.inf if max_steps is None else max_steps)
    if checkpoint_every < 1:
        raise OptionError(f"checkpoint_every must be at least 1; found {checkpoint_every}")
    is_first_host = jax.process_index() == 0
    console = Console(stderr=True, quiet=not (progress and is_first_host), markup=False, highlight=False)
    result: dict[str, Any] = {}
    if checkpoint is not None:
        order = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        settings = {**order, "data_checksum": data.checksum(), **(settings or {})}
        if checkpoint_file(checkpoint).exists():
            result = _resume(trainer, checkpoint, settings)
            console.print(f"resuming from step {trainer.step_count}")
    recorded = trainer.step_count
    log = MetricsFile(Path(metrics), trainer.step_count) if metrics and is_first_host else None

    def record(step: int, **values: Any) -> None:
        values = {"step": step, "epoch": math.ceil(step / per_epoch), **values}
        result.update(values)
        if log:
            log.write(values)

    def record_ended_step() -> None:
        """On a GPU that is the one before the newest, since waiting for each would leave the card idle."""
        nonlocal recorded
        if (report := trainer.last_report).step <= recorded:
            return
        recorded, loss = report.step, report.loss
        record(recorded, loss=loss, gradient_norm=report.gradient_norm, skipped_steps=report.skipped_steps)
        bar.update(task, completed=recorded, description=f"epoch {result['epoch']}  loss {loss:.4f}")
        if not console.is_terminal and recorded % max(total // 20, 1) == 0:
            console.print(f"step {recorded}/{total}: loss {loss:.4f}")

    def catch_up() -> None:
        with uninterrupted():
            trainer.wait()
            record_ended_step()

    def save() -> None:
        catch_up()
        if checkpoint is not None:
            with uninterrupted():
                trainer.save_checkpoint(checkpoint, {"settings": settings, "result": result})

    def evaluate_if_due() -> None:
        step = trainer.step_count
        is_due = step == total or (step and step % (evaluate_every or per_epoch) == 0)
        if evaluate and is_due and result.get("evaluated_at") != step:
            catch_up()
            measures = {name: float(value) for name, value in evaluate().items()}
            with uninterrupted():
                record(step, **{f"eval_{name}": value for name, value in measures.items()})
                result["evaluated_at"] = step
            console.print(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in measures.items()))

    @functools.lru_cache(1)
    def order_of(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(data)) if shuffle else np.arange(len(data))

    def batch(step: int) -> Batch:
        epoch, index = divmod(step, per_epoch)
        return data[order_of(epoch)[index * batch_size :][:batch_size]]

    if not trainer.step_count:  # a resumed run has its choice from the checkpoint
        planned = epochs * per_epoch
        trainer.expect(map(batch, _sample(planned, per_epoch, batch(0))), planned)
    try:
        with _progress_bar(console) as bar, ThreadPoolExecutor(1) as reader:
            task = bar.add_task("", total=total, completed=trainer.step_count)
            evaluate_if_due()  # in case the last run was stopped in the middle of it
            coming = reader.submit(batch, trainer.step_count)
            while trainer.step_count < total:
                inputs, labels = coming.result()
                coming = reader.submit(batch, trainer.step_count + 1)
                if is_last := trainer.step_count + 1 == total:
                    catch_up()
                with uninterrupted():
                    trainer.step(inputs, labels)
                    if is_last:
                        trainer.flush()
                        trainer.wait()
                    record_ended_step()
                evaluate_if_due()
                if trainer.step_count % checkpoint_every == 0 and trainer.step_count < total:
                    save()
    except KeyboardInterrupt:
        if checkpoint is not None and jax.process_count() == 1:  # other hosts may be at another step
            save()
            console.print(f"stopped at step {trainer.step_count}; run the same again to go on")
        raise
    save()
    return {name: value for name, value in result.items() if name != "evaluated_at"}


def _sample(steps: int, per_epoch: int, first: Batch) -> list[int]:
    """The steps whose batches stand for the run: as many as are cheap to hold, with an epoch's last among them."""
    size = sum(array.nbytes for array in jax.tree.leaves(first))
    count = min(steps, _MAX_SAMPLED_STEPS, _MAX_SAMPLED_BYTES // max(size, 1) + 1)
    return sorted({*range(count), per_epoch - 1})


def _resume(trainer: Trainer, checkpoint: str | os.PathLike[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    extra = read_header(checkpoint_file(checkpoint))["extra"]
    saved = extra if isinstance(extra, dict) else {}
    for name, value in saved.get("settings", {}).items():
        if settings.get(name, value) != value:
            raise CheckpointError(
                f"{checkpoint} is from a run whose {name.replace('_', ' ')} was {value!r}, not {settings[name]!r}; "
                "repeat its settings, or name another folder"
            )
    trainer.load_checkpoint(checkpoint)
    return saved.get("result", {})


def _progress_bar(console: Console) -> bars.Progress:
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(elapsed_when_finished=True))
    return bars.Progress("{task.description}", *columns, console=console, disable=not console.is_terminal)
