"""The part of a run's state that the host keeps."""

from dataclasses import dataclass

from .update import Measured


@dataclass
class Run:
    """Counters, and gradients that wait for an update.

    Attributes:
        pending: The mean over the batches since the last update, and how many terms it has.
    """

    seed: int
    steps: int = 0
    skipped: int = 0
    gradient_norm: float | None = None
    pending_steps: int = 0
    pending: tuple[Measured, int] | None = None

    @property
    def key(self) -> tuple[int, int]:
        """All the random state that there is, so a resumed run draws what an unbroken one would."""
        return self.seed, self.steps
