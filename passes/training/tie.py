"""Restores the tie between an embedding and an output layer."""

from dataclasses import dataclass

from ...graph import Model
from ...graph.parameters.restoring import Restoration
from ...graph.parameters.ties import tie
from ..pipeline.base import Pass


@dataclass
class Tie(Pass):
    """Makes a MatMul whose weight is another one transposed, to the bit, read that other.

    Exporters fold the transpose of a tied output layer into a second weight. `Trainer` and `Gradient` do this by
    themselves.
    """

    not_after = {"gradient": "the two weights would already have a gradient each"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        tie(Restoration(model))
