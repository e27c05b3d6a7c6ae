"""Finds the scalars that some exporters store as initializers, but that belong to an attention's mask and scale."""

from .ir import Constant, Model, Tensor
from .traits import ELEMENTWISE, RESHAPES

_BUILDS_A_MASK = ELEMENTWISE | RESHAPES | {"Concat", "Expand", "ScatterND", "Slice", "Transpose", "Trilu"}
_SCALES = RESHAPES | {"Cast", "Div", "Mul", "Sqrt", "Transpose"}


def attention_constants(model: Model) -> set[Constant]:
    """They are compiled in, since dead rows and fusion can only be proved from their values."""
    pending: list[tuple[Tensor, bool]] = []
    for node in model.graph.nodes:
        if node.kind == "Softmax" and node.outputs[0].outputs:
            guards = [reader for reader in node.outputs[0].outputs if reader.kind == "Where"]
            pending += [(node.inputs[0], False), *((guard.inputs[1], False) for guard in guards)]
    seen = set(pending)
    while pending:
        tensor, is_before_scores = pending.pop()
        if (producer := tensor.producer) is None:
            continue
        is_scores = producer.kind == "MatMul" and not is_before_scores
        if is_scores or producer.kind in (_SCALES if is_before_scores else _BUILDS_A_MASK):
            found = {(operand, is_before_scores or is_scores) for operand in producer.inputs} - seen
            seen |= found
            pending += found
    scalars = {tensor for tensor, _ in seen if isinstance(tensor, Constant) and not tensor.shape}
    return scalars.difference(model.graph.inputs)
