"""A graph as a pure JAX function. No devices and no state."""

from . import kernels, ops
from .registry import lowers
from .tracing.context import Target
from .tracing.program import Program

__all__ = ["Program", "Target", "kernels", "lowers", "ops"]
