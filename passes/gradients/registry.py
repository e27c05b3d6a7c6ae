"""The table of gradient rules."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import onnx

from ...graph import Node, Tensor
from ...graph.normalize.functions import has_standard_body

# Builds the gradient of one operand. It is called only if that gradient is needed.
Term = Callable[[], Tensor]
Terms = Term | Sequence[Term | None]
Function = TypeVar("Function", bound=Callable[..., Terms])


class NotPortable(Exception):
    """This form of the op has no gradient in standard ONNX, so it goes through the generic node."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Terms] | None
    operands: Collection[int] | None = None
    broadcasts: bool = False
    wide: bool = False
    keywords: Collection[str] = ()

    def differentiates(self, position: int) -> bool:
        return self.operands is None or position in self.operands


RULES: dict[str, Rule] = {}

# From a Builder, a node and its operands as float32: each output in float32 and without rounding, or None.
Surrogate = Callable[..., Sequence[Tensor | None]]
SURROGATES: dict[str, Surrogate] = {}

# Ops of old opsets that `normalize` replaces.
_SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}


def gradient(
    *kinds: str, operands: Collection[int] | None = None, broadcasts: bool = False, wide: bool = False
) -> Callable[[Function], Function]:
    """Registers a function as the gradient of ops, named "Relu" or "com.example.MyOp".

    The function takes a Builder, the cotangent `dy` of the first output, that output `y`, the inputs by position and
    the attributes as keywords. It returns one `Term` for each input. A rule for an op with several differentiable
    outputs takes the keyword `cotangents`, a list with None where there is none; `node` gets the node.

    Args:
        operands: The inputs that have a gradient, if not all the float ones do. The rest are declared zero.
        broadcasts: The terms have the output's shape, and are to be summed down to each operand's.
        wide: The rule gets float32 in place of float16 and bfloat16, and its terms are cast back.
    """

    def register(function: Function) -> Function:
        for kind in kinds:
            RULES[kind] = Rule(function, operands, broadcasts, wide, tuple(inspect.signature(function).parameters))
        return function

    return register


def zero_gradient(*kinds: str) -> None:
    """Declares that the ops' outputs do not vary with their inputs, which differs from having no rule."""
    RULES.update(dict.fromkeys(kinds, Rule(None, operands=())))


def generic_gradient(*kinds: str, operands: Collection[int] | None = None) -> None:
    """Declares that the ops are differentiated through their lowering, which only Suture can run."""
    RULES.update(dict.fromkeys(kinds, Rule(None, operands)))


def surrogate(*kinds: str) -> Callable[[Surrogate], Surrogate]:
    """Registers what stands in for ops that make or read quantized tensors, where a gradient passes through those."""

    def register(function: Surrogate) -> Surrogate:
        SURROGATES.update(dict.fromkeys(kinds, function))
        return function

    return register


def support(kind: str) -> Literal["portable", "generic", "zero"] | None:
    """The kind of gradient that an op has. None if it has no rule, as is right for an op on integers or strings."""
    if kind in SURROGATES:
        return "portable"
    if rule := RULES.get(_SUCCESSORS.get(kind, kind)):
        return "portable" if rule.function else "zero" if rule.operands == () else "generic"
    domain, _, op = kind.rpartition(".")
    version = 1 if domain else onnx.defs.onnx_opset_version()
    return "portable" if has_standard_body(Node(op, domain=domain), {domain: version}) else None
