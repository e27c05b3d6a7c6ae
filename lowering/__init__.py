"""A graph as a pure JAX function. No devices and no state."""

from . import ops
from .context import Target
from .program import Program
from .registry import lowers

__all__ = ["Program", "Target", "lowers", "ops"]
