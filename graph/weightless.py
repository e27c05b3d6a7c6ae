"""The tensors that a host can work out cheaply before a batch runs, such as masks and positions."""

from .ir import Model, Tensor
from .schemas import is_random
from .traits import ELEMENTWISE, REDUCTIONS, RESHAPES, is_static

_CHEAP = ELEMENTWISE | RESHAPES | REDUCTIONS
_CHEAP |= {"ArgMax", "ArgMin", "CastLike", "Concat", "Constant", "ConstantOfShape", "CumSum", "Expand", "Gather"}
_CHEAP |= {"GatherElements", "GatherND", "Pad", "Range", "ScatterND", "Slice", "Split", "Tile", "Transpose", "Trilu"}


def weightless_tensors(model: Model) -> set[Tensor]:
    """Those of a static graph that need no weight and no heavy op."""
    found: set[Tensor] = set(model.required_inputs)
    for node in model.graph.nodes:
        reads = node.inputs[:1] if node.kind == "CastLike" else node.reads()
        if node.kind in _CHEAP and not is_random(node.kind) and is_static(node) and found.issuperset(reads):
            found.update(node.outputs)
    return found
