"""Trains for some epochs, with progress, evaluation and checkpoints."""

import contextlib
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from ...graph.errors import InputError, OptionError, abridged
from ...graph.weights.files import check_writable
from .best import Best
from .checkpoint import CheckpointError, checkpoint_file, claimed_checkpoint, read_header
from .dataset import Examples
from .divergence import DivergedError, Watch
from .epochs import Epochs
from .interrupts import uninterrupted
from .journal import Journal
from .trainer import PathLike, Trainer

Evaluate = Callable[[], Mapping[str, float]]

_BATCHES_AHEAD = 3


def fit(
    trainer: Trainer,
    data: Examples,
    *,
    batch_size: int = 8,
    epochs: int = 1,
    max_steps: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    drop_last: bool = False,
    evaluate: Evaluate | None = None,
    evaluate_every: int | None = None,
    best: PathLike | None = None,
    best_by: str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 500,
    settings: Mapping[str, Any] | None = None,
    metrics: PathLike | None = None,
    report: PathLike | None = None,
    progress: bool = True,
    finish: Callable[[], object] | None = None,
    rescue: PathLike | None = None,
) -> dict[str, Any]:
    """Trains from the trainer's `step_count` to the end of the last epoch. Returns the last loss and evaluation.

    The data and the destinations are checked before the first step. A run that has diverged raises.

    Args:
        data: A `Dataset`, or what a `suture.data.Reader` has read.
        seed: With the epoch's number, decides the order of the examples.
        evaluate: Gives measures by name. It runs after each epoch, or every `evaluate_every` steps, and at the end.
        best: A folder for the checkpoint of the best evaluation. The run ends by going back to it.
        best_by: The measure that decides. By default "accuracy", or else the first. Less of a loss is better.
        checkpoint: A folder that is saved to every `checkpoint_every` steps, at the end, on Ctrl-C and on an error. If
            it holds a checkpoint, the run goes on from there, and ends as it would have with no break.
        settings: Whatever else must be the same in a run that resumes, such as the learning rate.
        metrics: A file that gets one line of JSON for each step and each evaluation.
        report: A page to write at the end, with the curves.
        finish: Runs last, to export, once the final weights have shown a finite loss.
        rescue: Where an error or Ctrl-C saves a run that has no `checkpoint`. A name that is taken gets a number.

    Example:
        suture.fit(trainer, suture.Dataset({"x": x}, labels), batch_size=32, epochs=3, checkpoint="run")
    """
    plan = Epochs(data, epochs, batch_size, shuffle, seed, drop_last)
    for name, value in (("checkpoint_every", checkpoint_every), ("evaluate_every", evaluate_every or 1)):
        if value < 1:
            raise OptionError(f"{name} must be at least 1; found {value}")
    if best is not None and evaluate is None:
        raise OptionError("best= needs evaluate=")
    total = plan.steps if max_steps is None else min(plan.steps, max_steps)
    own, saved = {**plan.settings, "number_of_examples": len(data), **(settings or {})}, {}
    with contextlib.ExitStack() as held:
        if checkpoint is not None or rescue is not None:
            own["data_checksum"] = data.checksum()
        is_writer = jax.process_index() == 0
        for file in (checkpoint_file(path) for path in (checkpoint, best) if path is not None and is_writer):
            held.enter_context(claimed_checkpoint(file))
            check_writable(file)
        if report is not None and is_writer:
            check_writable(Path(report))
        if checkpoint is not None:
            saved = _resume(trainer, checkpoint, own)
        if "data_checksum" not in saved.get("settings", ()):
            trainer.check(data, batch_size, drop_last=drop_last or total < plan.per_epoch)
        journal = Journal(saved, trainer.step_count, total, plan.per_epoch, progress)
        held.enter_context(journal).begin(Path(metrics) if metrics else None)
        if saved:
            journal.say(f"resuming from step {trainer.step_count}")
        keeper = None if best is None else Best(best, best_by, saved.get("best"))
        loop = _Loop(trainer, plan, journal, own, saved.get("reference"), keeper)
        if not trainer.step_count:  # a resumed run has its choice from the checkpoint
            trainer.expect(map(plan.batch, plan.sample()), plan.steps)
        try:
            loop.run(total, evaluate, evaluate_every or plan.per_epoch, checkpoint, checkpoint_every)
            if (finish and not loop.has_sound_evaluation) or loop.watch.has_doubts or trainer.skipped_steps:
                loop.watch.test(is_end=True)
            loop.save(checkpoint)
            result = {name: value for name, value in journal.result.items() if name != "evaluated_at"}
            result |= keeper.restore(trainer) if keeper else {}
            if finish:
                finish()
        except DivergedError:  # these weights must not take the place of an earlier checkpoint
            raise
        except BaseException as error:
            loop.save_after(error, checkpoint, rescue)
            raise
    if report is not None and is_writer:
        own.pop("data_checksum", None)
        journal.curves.write_page(
            Path(report), f"Training on {Path(data.name).name}", result, {"epochs": epochs, **own}
        )
    return result


class _Loop:
    def __init__(
        self,
        trainer: Trainer,
        plan: Epochs,
        journal: Journal,
        settings: dict[str, Any],
        reference: list[float] | None,
        best: Best | None,
    ) -> None:
        self._trainer, self._plan, self._journal, self._settings = trainer, plan, journal, settings
        self._first, self._best = trainer.step_count, best
        trainer.wait()
        self.watch = Watch(trainer, plan.batch, reference)

    @property
    def has_sound_evaluation(self) -> bool:
        """Whether one has shown that these weights have not diverged, which spares the compile for a test."""
        result = self._journal.result
        is_current = result.get("evaluated_at") == self._trainer.step_count
        return is_current and self.watch.is_sound(result.get("eval_loss", math.nan))

    def run(self, total: int, evaluate: Evaluate | None, every: int, checkpoint: PathLike | None, saves: int) -> None:
        trainer = self._trainer

        def evaluate_if_due() -> None:
            step = trainer.step_count
            if evaluate and (step == total or (step and step % every == 0)):
                self._evaluate(evaluate)

        evaluate_if_due()  # in case the last run was stopped in the middle of it
        with ThreadPoolExecutor(1) as reader:
            ahead = (reader.submit(self._plan.batch, step) for step in range(trainer.step_count, total))
            coming = deque(itertools.islice(ahead, _BATCHES_AHEAD))
            while trainer.step_count < total:
                inputs, labels = coming.popleft().result()
                coming.extend(itertools.islice(ahead, 1))
                self._step(inputs, labels, is_last=trainer.step_count + 1 == total)
                if self.watch.is_due:
                    self._catch_up()
                    self.watch.test()
                evaluate_if_due()
                if checkpoint is not None and trainer.step_count % saves == 0 and trainer.step_count < total:
                    self._catch_up()
                    if self.watch.has_doubts:
                        self.watch.test()
                    self.save(checkpoint)

    def _step(self, inputs: Mapping[str, Any], labels: Any, is_last: bool) -> None:
        trainer = self._trainer
        try:
            if is_last:
                self._catch_up()
            with uninterrupted():
                trainer.step(inputs, labels)
                if is_last:
                    trainer.flush()
                    trainer.wait()
                self._record_ended_step()
        except InputError as error:
            self._settings.pop("data_checksum", None)  # so that the run can go on once the data has been mended
            # A GPU tells of a step that has ended, or refuses a batch while the step before it is still running.
            data, recorded = self._plan.data, self._journal.recorded
            step = recorded if trainer.last_report.step > recorded else trainer.step_count
            places = (data.place(row).removeprefix("row ") for row in self._plan.rows(step))
            raise InputError(f"{data.name}: in the rows {abridged(places, 16)}: {error}") from error.__cause__

    def _evaluate(self, evaluate: Evaluate) -> None:
        if self._journal.result.get("evaluated_at") == (step := self._trainer.step_count):
            return
        self._catch_up()
        measures = {name: float(value) for name, value in evaluate().items()}
        with uninterrupted():
            if self._best:
                self._best.consider(self._trainer, measures)
            self._journal.add_evaluation(step, measures)
        if not all(map(math.isfinite, measures.values())):
            self.watch.test()

    def _record_ended_step(self) -> None:
        """On a GPU that is the one before the newest, since waiting for each would leave the card idle."""
        if (report := self._trainer.last_report).step > self._journal.recorded:
            self.watch.see(report)
            self._journal.add_step(report)

    def _catch_up(self) -> None:
        with uninterrupted():
            self._record_ended_step()
            self._trainer.wait()
            self._record_ended_step()

    def save(self, checkpoint: PathLike | None) -> None:
        if checkpoint is not None:
            extra = {
                "settings": self._settings,
                "result": self._journal.result,
                "curves": self._journal.curves.to_json(),
                "reference": self.watch.reference,
                "best": self._best.found if self._best else None,
            }
            with uninterrupted():
                self._trainer.save_checkpoint(checkpoint, extra)

    def save_after(self, error: BaseException, checkpoint: PathLike | None, rescue: PathLike | None) -> None:
        """Keeps the steps so far, and notes on `error` what became of them."""
        step, is_ctrl_c = self._trainer.step_count, isinstance(error, KeyboardInterrupt)
        if self._best and step < self._journal.recorded:  # it has gone back, and `checkpoint` has the last step
            error.add_note(f"the best step is saved in {self._best.path}")
            return
        is_rescue = checkpoint is None
        if checkpoint is None and rescue is not None and step > self._first:
            names = (os.fspath(rescue) + (f".{number}" if number else "") for number in itertools.count())
            checkpoint = next(name for name in names if not os.path.lexists(name))
        if checkpoint is None or not step or jax.process_count() > 1:  # other hosts may be at another step
            return
        with contextlib.suppress(Exception):  # a full disk or a second bad step must not hide the first error
            self._catch_up()
        try:
            self.save(checkpoint)
        except Exception as failure:
            error.add_note(f"the run could not be saved: {failure}")
            if is_ctrl_c:
                raise
        else:
            if is_ctrl_c and not is_rescue:
                self._journal.say(f"stopped at step {step}; run the same again to go on")
            else:
                error.add_note(f"the run is saved at step {step}, and goes on from the checkpoint {checkpoint}")


def _resume(trainer: Trainer, checkpoint: PathLike, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Loads the checkpoint, if there is one, and returns what `fit` saved with it."""
    if not checkpoint_file(checkpoint).exists():
        return {}
    extra = read_header(checkpoint_file(checkpoint))["extra"]
    saved = extra if isinstance(extra, dict) else {}
    for name, value in sorted(saved.get("settings", {}).items()):
        if settings.get(name, value) != value:
            raise CheckpointError(
                f"{checkpoint} is from a run whose {name.replace('_', ' ')} was {value!r}, not {settings[name]!r}; "
                "repeat its settings, or name another folder"
            )
    trainer.load_checkpoint(checkpoint)
    return saved
