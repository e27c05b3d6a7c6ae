"""Tells a run that has diverged from one that has met a bad batch."""

import math
from collections.abc import Callable

from ...graph.errors import SutureError
from .run import StepReport

_GROWTH = 1e4
_BAD_STEPS_BEFORE_A_TEST = 3
_MAX_SKIPS = 50  # more than a float16 loss scale can be halved


class DivergedError(SutureError):
    """Training has ruined the weights, or cannot change them."""


class Watch:
    """Follows the steps' reports. When they look bad, it tests the weights on a batch that was fine early in the run.

    Args:
        loss_at: The loss that the current weights have on the batch of a step.
        start: The report of the step that the run goes on from.

    Attributes:
        reference: The first step whose loss was finite, and that loss.
    """

    def __init__(self, loss_at: Callable[[int], float], start: StepReport, reference: list[float] | None) -> None:
        self.reference = reference
        self._loss_at = loss_at
        self._last = start
        self._has_updated = start.step > start.skipped_steps
        self._bad_steps = self._skips = 0

    @property
    def has_doubts(self) -> bool:
        return bool(self._bad_steps or self._skips)

    @property
    def is_due(self) -> bool:
        return self._skips >= _MAX_SKIPS or self._bad_steps % _MAX_SKIPS == _BAD_STEPS_BEFORE_A_TEST

    def see(self, report: StepReport) -> None:
        is_skipped, self._last = report.skipped_steps > self._last.skipped_steps, report
        if math.isnan(report.loss) and report.gradient_norm == 0 and self._has_updated:  # no label counted
            return
        if self.reference is None and math.isfinite(report.loss):
            self.reference = [report.step, report.loss]
        self._bad_steps = 0 if abs(report.loss) < self._limit else self._bad_steps + 1
        if is_skipped:
            self._skips += 1
        elif report.gradient_norm is not None and math.isfinite(report.gradient_norm):
            self._skips, self._has_updated = 0, True

    def test(self, *, is_end: bool = False) -> None:
        """Raises if the run has diverged."""
        step = self._last.step
        if self.reference and self._has_updated:
            first, before = self.reference
            now = self._loss_at(int(first))
            # Running statistics that lag behind can make the loss huge in inference mode alone.
            if not math.isfinite(now) or (self._bad_steps and abs(now) >= self._limit):
                raise DivergedError(
                    f"the run has diverged: by step {step}, the loss on the batch of step {first:g} has gone from "
                    f"{before:.4g} to {now:.4g}. Lower the learning rate, or clip the gradients"
                )
        has_never_worked = not self._has_updated or self.reference is None
        if self._skips >= _MAX_SKIPS or (is_end and self._skips and has_never_worked):
            which = f"the last {self._skips} updates were" if self._has_updated else "every step was"
            raise DivergedError(
                f"{which} skipped up to step {step}, since no loss and gradient was finite; "
                "`suture debug --nan` finds the node that makes a NaN"
            )

    @property
    def _limit(self) -> float:
        return _GROWTH * max(abs(self.reference[1]), 1) if self.reference else math.inf
