"""One static graph for a range of input sizes.

Each varying axis is padded to a capacity, and its true size arrives at run time. Padding may hold any value: an op
that mixes elements along such an axis masks it first. Shape arithmetic is done on symbolic sizes, and whatever had to
be decided from the sizes at hand becomes a guard, which a later call must pass to use the same graph.
"""

from . import attention, indexing, mixing, moves
from .sizes import Unhandled
from .sweep import Bound, Padding, pad

__all__ = ["Bound", "Padding", "Unhandled", "attention", "indexing", "mixing", "moves", "pad"]
