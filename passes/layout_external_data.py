"""Decides how weights are stored beside the model."""

from dataclasses import dataclass

from ..graph import Model
from ..graph.weights.layout import Layout
from .pipeline.base import Pass


@dataclass
class LayoutExternalData(Pass):
    """Marks weights to be saved as external data: equal ones once, each aligned for mapping. It reads none of them.

    Args:
        threshold: Tensors of fewer bytes stay in the model's file.
        shard_size: The most bytes in one data file. A larger tensor gets a file of its own.
    """

    threshold: int = 1024
    shard_size: int | None = None

    def __post_init__(self) -> None:
        Layout(self.threshold, self.shard_size)  # refuses a bad option before any pass runs

    def apply(self, model: Model) -> None:
        model.layout = Layout(self.threshold, self.shard_size)
