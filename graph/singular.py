"""The ops whose value or slope is infinite or NaN for some finite operand. A stand-in for a row must avoid those."""

import numpy as np

from .ir import Node
from .traits import literal

_SAFE = {"Acosh": (0, 2.0), "Div": (1, 1.0), "Mod": (1, 1.0), "Pow": (0, 1.0)} | dict.fromkeys(
    ("Acos", "Asin", "Atanh", "Cosh", "Exp", "Log", "Reciprocal", "Sinh", "Sqrt"), (0, 0.5)
)
_SAFE |= dict.fromkeys(("LpNormalization", "ReduceL2", "ReduceLogSum"), (0, 1.0))


def singular_operand(node: Node) -> tuple[int, float] | None:
    """The position of the operand at fault, and a value at which it is not."""
    if node.kind == "RMSNormalization" and node.attrs.get("epsilon") == 0:
        return 0, 1.0
    if node.kind == "Pow" and (power := literal(node.inputs[1])) is not None and np.isin(power, (1, 2, 3)).all():
        return None
    return _SAFE.get(node.kind)
