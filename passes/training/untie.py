"""Separates parameters that an exporter stored once because their values were equal."""

from dataclasses import dataclass

from ...graph import Model
from ...graph.parameters.merged import separate
from ...graph.parameters.restoring import Restoration
from ..pipeline.base import Pass


@dataclass
class Untie(Pass):
    """Gives each layer its own copy of a weight that an exporter merged with an equal one.

    Fresh biases are all zeros and fresh scales all ones, so a new model's export has one of each for every width.
    Weights that the network itself shares stay shared. No bytes are copied. `Trainer` and `Gradient` do this by
    themselves.
    """

    not_after = {"gradient": "the merged weights would already have one gradient"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        separate(Restoration(model))
