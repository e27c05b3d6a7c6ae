"""The host's side of a run: it counts steps, launches them, and reviews each once the device is done with it."""

import functools
import math
import warnings
import weakref
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from ...graph.errors import InputError
from ..dispatch.checks import InFlight
from ..dispatch.executor import Executor
from ..forks import refuse_after_fork
from .engine import Engine, Launched, Part
from .interrupts import uninterrupted
from .recipe import TrainingWarning
from .update import Measured


@dataclass(frozen=True)
class StepReport:
    """A step that has ended.

    Attributes:
        gradient_norm: That of the newest update, before any clipping.
        skipped_steps: How many updates have been left out so far.
    """

    step: int = 0
    loss: float = math.nan
    gradient_norm: float | None = None
    skipped_steps: int = 0


class Run:
    """Where calls run ahead, a step is reviewed once the next has been launched, or something is read.

    Attributes:
        steps: How many have been launched.
        report: The newest that has been reviewed.
        pending: The mean over the batches since the last update.
    """

    def __init__(self, engine: Engine, executor: Executor, seed: int, accumulate: int) -> None:
        self.engine, self.seed = engine, seed
        self.steps, self.pending_steps, self.report = 0, 0, StepReport()
        self.pending: Measured | None = None
        self.executor, self._accumulate, self._in_flight = executor, accumulate, InFlight()

    @property
    def key(self) -> tuple[int, int]:
        """All the random state that there is, so a resumed run draws what an unbroken one would."""
        return self.seed, self.steps

    def is_whole(self, parts: list[Part]) -> bool:
        """Whether this batch makes an update by itself."""
        return self._accumulate == len(parts) == 1 and self.pending is None

    def step(self, parts: list[Part]) -> jax.Array:
        with uninterrupted():  # between donating the state and getting it back, Ctrl-C would lose it
            launched = self.engine.step(parts[0], self.key) if self.is_whole(parts) else self._add(parts)
            if launched.verdicts is not None and not self.executor.runs_ahead:
                launched.verdicts.raise_if_failed()
            self.steps += 1
            self._follow_with(launched)
        return launched.loss

    def flush(self) -> None:
        refuse_after_fork()
        with uninterrupted():
            if self.pending:
                self._follow_with(Launched(report=self._update()))

    def wait(self) -> None:
        refuse_after_fork()
        self._in_flight.follow_with(None)

    def _add(self, parts: list[Part]) -> Launched:
        batch = self.engine.measure(parts, self.key, self.pending.statistics if self.pending else {}, training=True)
        loss = jnp.copy(batch.loss)
        self.pending, self.pending_steps = self.engine.merge(self.pending, batch), self.pending_steps + 1
        return Launched(loss, self._update() if self.pending_steps >= self._accumulate else None)

    def _update(self) -> jax.Array:
        assert self.pending is not None
        report = self.engine.apply(self.pending)
        self.pending, self.pending_steps = None, 0
        return report

    def _follow_with(self, launched: Launched) -> None:
        if not self.executor.runs_ahead:
            return self._review(self.steps, launched)
        for array in (launched.report, None if launched.verdicts else launched.loss):
            if array is not None:
                array.copy_to_host_async()
        # Weakly, or a trainer that is dropped would keep its weights on the card until the cycle collector runs.
        review = functools.partial(Run._review, weakref.proxy(self), self.steps, launched)
        return self._in_flight.follow_with(review, launched.loss)

    def _review(self, step: int, launched: Launched) -> None:
        self.executor.wait_for(launched.loss if launched.report is None else launched.report)
        found = [] if launched.report is None else np.asarray(launched.report).tolist()
        # A whole step's report has its loss, which spares a second transfer.
        loss = found[0] if launched.verdicts else self.report.loss if launched.loss is None else float(launched.loss)
        is_skipped = not all(map(math.isfinite, found))
        norm = found[1] if found else self.report.gradient_norm
        self.report = StepReport(step, loss, norm, self.report.skipped_steps + is_skipped)
        if not is_skipped:
            return
        skipped = f"step {step} was skipped, and the weights are unchanged"
        try:
            if launched.verdicts is not None:
                launched.verdicts.raise_if_failed()
        except InputError as error:
            raise InputError(f"{skipped}: {error}") from None
        if not math.isfinite(found[0]):
            cause = f"the loss is not finite ({found[0]})"
        elif len(found) > 2:
            cause = f"a float16 gradient is not finite, so the loss scale is now {found[2]:g}"
        else:
            cause = "a gradient is not finite"
        warnings.warn(f"{skipped}: {cause}", TrainingWarning, stacklevel=2)
