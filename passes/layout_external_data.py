"""Decides how weights are stored beside the model."""

from dataclasses import dataclass

from ..graph import Model
from ..graph.layout import Layout
from .base import Pass


@dataclass
class LayoutExternalData(Pass):
    """Marks tensors of at least `threshold` bytes to be saved as external data, aligned for mapping."""

    threshold: int = 1024

    def apply(self, model: Model) -> None:
        model.layout = Layout(self.threshold)
