"""The reverse sweep, and its rules in `rules/`."""

from . import rules
from .backward import Backward
from .registry import gradient

__all__ = ["Backward", "gradient", "rules"]
