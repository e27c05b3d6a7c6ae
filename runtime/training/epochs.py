"""Which examples each step of a run trains on."""

import functools
import math

import jax
import numpy as np

from ...graph.errors import OptionError
from .dataset import Batch, Dataset

_MAX_SAMPLED_STEPS = 2048
_MAX_SAMPLED_BYTES = 1 << 26


def count_steps(examples: int, batch_size: int, epochs: int = 1, drop_last: bool = False) -> int:
    """How many batches `fit` trains on, for the length of a schedule."""
    if batch_size < 1 or epochs < 1:
        raise OptionError(f"the batch size and the epochs must be at least 1; found {batch_size} and {epochs}")
    if drop_last and examples < batch_size:
        raise OptionError(f"there is no full batch of {batch_size} in {examples} examples")
    return epochs * (examples // batch_size if drop_last else math.ceil(examples / batch_size))


class Epochs:
    """Steps count from 0.

    Attributes:
        settings: All that decides the order.
    """

    def __init__(self, data: Dataset, count: int, batch_size: int, shuffle: bool, seed: int, drop_last: bool) -> None:
        self.data = data
        self.steps = count_steps(len(data), batch_size, count, drop_last)
        self.per_epoch = self.steps // count
        self.settings = {"batch_size": batch_size, "shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        self._size = batch_size

        @functools.lru_cache(1)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([seed, epoch]).permutation(len(data)) if shuffle else np.arange(len(data))

        self._order = order

    def rows(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.per_epoch)
        return self._order(epoch)[index * self._size :][: self._size]

    def batch(self, step: int) -> Batch:
        return self.data[self.rows(step)]

    def sample(self) -> list[int]:
        """The steps whose batches stand for the run: as many as are cheap to hold, with an epoch's last among them."""
        size = sum(array.nbytes for array in jax.tree.leaves(self.batch(0)))
        count = min(self.steps, _MAX_SAMPLED_STEPS, _MAX_SAMPLED_BYTES // max(size, 1) + 1)
        return sorted({*range(count), self.per_epoch - 1})
