"""`suture inspect`."""

from .options import ModelPath


def inspect(model: ModelPath) -> None:
    """Describe a model."""
