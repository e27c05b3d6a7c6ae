"""Dead-row elimination: finds the rows of each tensor that the outputs depend on, and computes only those.

`facts` finds exact zeros, `liveness` works back from the outputs, `planning` groups rows into a few bucketed sets for
a batch, and `packing` and `cropping` rewrite the graph for a plan.
"""

from .packing import EliminateDeadRows
from .planning import Need, RowPlanner

__all__ = ["EliminateDeadRows", "Need", "RowPlanner"]
