"""The elementwise work that a generated CPU kernel does on its results, before it stores them."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

QUANTIZING = {"DequantizeLinear", "QuantizeLinear"}
KINDS = {"Add", "Cast", "Clip", "Div", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu"} | {
    "PRelu", "Sigmoid", "Sub", "Tanh", *QUANTIZING
}  # fmt: skip


class Step(NamedTuple):
    """An op. A position counts through the kernel's own result, the operands, and the steps; None is an omitted one.

    The operands are float32, int32 or bytes, and have one value in all, for each column, or for each element.
    """

    kind: str
    positions: tuple[int | None, ...]
    attrs: tuple[tuple[str, Any], ...] = ()


def as_text(steps: Sequence[Step]) -> str:
    """For an attribute of a node."""
    return json.dumps(steps)


def from_text(text: str) -> tuple[Step, ...]:
    return tuple(Step(kind, tuple(positions), tuple(map(tuple, attrs))) for kind, positions, attrs in json.loads(text))
