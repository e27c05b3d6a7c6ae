"""The table of lowering rules."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    known: frozenset[int]
    hints: frozenset[int]
    runs_on_host: bool
    keywords: frozenset[str]

    def keeps_known(self, position: int) -> bool:
        """Whether a known operand arrives as a NumPy array. A rule that takes the interpreter hands its own on."""
        return position in self.known or position in self.hints or "interpreter" in self.keywords


RULES: dict[str, Rule] = {}

# Rules that take the place of an op's own when the input at a position depends on data.
TRACED_RULES: dict[str, tuple[int, Rule]] = {}


def lowers(
    *kinds: str, known: Iterable[str] = (), hints: Iterable[str] = (), if_traced: str | None = None
) -> Callable[[Function], Function]:
    """Registers a function as the lowering of ops, named "Relu" or "com.example.MyOp".

    The function takes the inputs by position (None if omitted) and the attributes as keywords with the spec's
    defaults. It returns one value, or a tuple with one for each output; a list is an ONNX sequence.

    If its first parameter is `xp`, it gets `numpy` when all inputs are known while tracing and `jax.numpy` otherwise.
    That is how shape arithmetic stays out of the executable. A keyword parameter `node` gets the node, `opset` the
    version of its domain, and `interpreter` the means to lower other nodes. A subgraph arrives as a function.

    Args:
        known: Inputs that the rule needs as NumPy arrays. If one depends on data, the graph is cut there.
        hints: Inputs that arrive as NumPy arrays when they happen to be known, for a cheaper lowering.
        if_traced: An input. This is a second rule for the op, used when that input depends on data.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        operands = [name for name in parameters if name != "xp"]
        positions = [frozenset(map(operands.index, names)) for names in (known, hints)]
        rule = Rule(function, positions[0], positions[1], "xp" in parameters, frozenset(parameters))
        for kind in kinds:
            if if_traced is None:
                RULES[kind] = rule
            else:
                TRACED_RULES[kind] = operands.index(if_traced), rule
        return function

    return register
