"""Chooses the program that serves a batch."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from ..graph import Model
from ..lowering import Program, Target
from ..passes import Pipeline


class Tuner:
    """Makes programs from one model. It holds no weight arrays, so variants of a model can share it.

    Args:
        finish: Passes that run after the tuning ones, such as Gradient.
        variable: The names of initializers that are trained.

    Attributes:
        general: The program for `model` as it is. Every tuned program reads only weights that this one reads.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        finish: Pipeline | None = None,
        variable: Collection[str] = (),
        dump_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.general = Program(finish.run(model) if finish else model, variable)

    def select(self, inputs: Mapping[str, Any]) -> tuple[Program, Mapping[str, Any]]:
        """The program for these checked inputs, and what to feed it. Inputs may be `jax.ShapeDtypeStruct`s."""
        return self.general, inputs
