"""The reverse sweep, and its rules in `rules/`."""

from . import rules
from .backward import Backward
from .registry import generic_gradient, gradient, support, zero_gradient

__all__ = ["Backward", "generic_gradient", "gradient", "rules", "support", "zero_gradient"]
