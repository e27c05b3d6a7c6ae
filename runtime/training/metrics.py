"""Measures of a model on a dataset, and the file that records a run's."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...graph.errors import StorageError
from ...graph.weights.files import replacing, writing
from ...passes.training.loss import Loss
from ..strict_json import strict_json
from .criteria import as_scores
from .dataset import Dataset

if TYPE_CHECKING:
    from .trainer import Trainer


def mean_loss(trainer: "Trainer", data: Dataset, batch_size: int) -> float:
    """The loss over all of `data`, as if it were one batch."""
    total = count = 0.0
    for batch in data.batches(batch_size):
        loss, terms = map(float, trainer.measure(*batch))
        if terms:
            total, count = total + terms * loss, count + terms
    return total / count if count else math.nan


def predicted_classes(trainer: "Trainer", data: Dataset, batch_size: int, output: str, axis: int = -1) -> np.ndarray:
    scores = (as_scores(trainer.predict(x)[output]) for x, _ in data.batches(batch_size))
    return np.concatenate([np.argmax(each, axis) for each in scores])


def accuracy(trainer: "Trainer", data: Dataset, batch_size: int, loss: Loss) -> float:
    """The share of right classes among the labels that the cross-entropy `loss` counts."""
    found = predicted_classes(trainer, data, batch_size, loss.of or "logits", loss.axis)
    labels = data.labels.reshape(found.shape)
    if loss.shift:
        found, labels = found[..., :-1], labels[..., 1:]
    counted = labels != loss.ignore_index
    return float((found == labels)[counted].mean()) if counted.any() else math.nan


class MetricsFile:
    """JSON lines. Of an earlier file it keeps the records up to `step`, so a resumed run has each one once."""

    def __init__(self, path: Path, step: int) -> None:
        self._path = path
        kept = list(self._records_until(step)) if step and path.is_file() else []
        with replacing(path) as file:
            file.writelines(kept)

    def _records_until(self, step: int) -> Iterator[bytes]:
        with open(self._path, "rb") as file:
            for line in file:
                try:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        return
                except (KeyError, TypeError, ValueError):
                    raise StorageError(f"{self._path} is not a file of training metrics; name another") from None
                yield line

    def write(self, record: dict[str, Any]) -> None:
        with writing(self._path), open(self._path, "a", encoding="utf-8") as file:
            file.write(strict_json(record) + "\n")
