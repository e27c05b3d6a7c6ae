"""Dead-row elimination: finds the rows of each tensor that the outputs depend on, and computes only those.

Once for each shape, `liveness` works back from the outputs, with what `facts` and `visibility` know of masks, and
`planning` groups the rows into a few sets. For each batch, `need` runs the few `formulas` that are left. For each
choice of capacities, `elimination` rewrites the graph.
"""

from .elimination import EliminateDeadRows
from .groups import Hardware
from .need import Need
from .planning import RowPlanner

__all__ = ["EliminateDeadRows", "Hardware", "Need", "RowPlanner"]
