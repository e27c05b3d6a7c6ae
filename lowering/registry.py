"""The table of lowering rules."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax.numpy as jnp

from ..graph.errors import OptionError
from .tracing.context import current

Function = TypeVar("Function", bound=Callable[..., Any])
PLATFORMS = ("cpu", "gpu", "tpu")


@dataclass(frozen=True)
class Rule:
    """How an op is lowered. `cases` are the rules that take its place on a `platform` or `when` a test holds."""

    function: Callable[..., Any]
    known: frozenset[int]
    hints: frozenset[int]
    runs_on_host: bool
    keywords: frozenset[str]
    platform: str | None = None
    when: Callable[..., Any] | None = None
    cases: tuple["Rule", ...] = ()

    def keeps_known(self, position: int) -> bool:
        """Whether a known operand arrives as a NumPy array. A rule that takes the interpreter hands its own on."""
        return position in self.known or position in self.hints or "interpreter" in self.keywords

    def chosen(self, operands: Sequence[Any], attrs: Mapping[str, Any]) -> "Rule":
        """The newest case that applies in the current trace, or else this rule."""
        for case in self.cases:
            if case.platform in (None, current().target.platform) and (not case.when or case.when(*operands, **attrs)):
                return case
        return self


RULES: dict[str, Rule] = {}

# Rules that take the place of an op's own when the input at a position depends on data.
TRACED_RULES: dict[str, tuple[int, Rule]] = {}


def lowers(
    *kinds: str,
    known: Iterable[str] = (),
    hints: Iterable[str] = (),
    if_traced: str | None = None,
    platform: str | None = None,
    when: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Registers a function as the lowering of ops, named "Relu" or "com.example.MyOp".

    The function takes the inputs by position (None if omitted) and the attributes as keywords with the spec's
    defaults. It returns one value, or a tuple with one for each output; a list is an ONNX sequence.

    If its first parameter is `xp`, it gets `numpy` when all inputs are known while tracing and `jax.numpy` otherwise.
    That is how shape arithmetic stays out of the executable. A keyword parameter `node` gets the node, `opset` the
    version of its domain, and `interpreter` the means to lower other nodes. A subgraph arrives as a function.

    With `platform` or `when`, the function is a case of the op's general rule, whose `known` and `hints` it shares.
    The newest case that applies is used. A new general rule replaces the old one with all its cases.

    Args:
        known: Inputs that the rule needs as NumPy arrays. If one depends on data, the graph is cut there.
        hints: Inputs that arrive as NumPy arrays when they happen to be known, for a cheaper lowering.
        if_traced: An input. This is a second rule for the op, used when that input depends on data.
        platform: The only platform that the case is for.
        when: Takes the node's inputs and attributes, and tells from their types whether the case applies.
    """
    is_case = platform is not None or when is not None
    if is_case:
        _check_case(kinds, platform, when, bool(known or hints or if_traced))

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        operands = [name for name in parameters if name != "xp"]
        positions = [frozenset(map(operands.index, names)) for names in (known, hints)]
        rule = Rule(function, positions[0], positions[1], "xp" in parameters, frozenset(parameters), platform, when)
        for kind in kinds:
            if is_case:
                general = RULES[kind]
                case = replace(rule, known=general.known, hints=general.hints)
                RULES[kind] = replace(general, cases=(case, *general.cases))
            elif if_traced is None:
                RULES[kind] = rule
            else:
                TRACED_RULES[kind] = operands.index(if_traced), rule
        return function

    return register


def lower(kind: str, *operands: Any, **attrs: Any) -> Any:
    """For a rule that builds on another op: that op's result, by whichever of its cases applies."""
    rule = RULES[kind].chosen(operands, attrs)
    return rule.function(*([jnp] if rule.runs_on_host else []), *operands, **attrs)


def _check_case(kinds: Iterable[str], platform: str | None, when: object, names_inputs: bool) -> None:
    if platform is not None and platform not in PLATFORMS:
        raise OptionError(f"platform must be one of {', '.join(PLATFORMS)}; found {platform!r}")
    if when is not None and not callable(when):
        raise OptionError(f"when must be a function of the op's inputs and attributes; found {when!r}")
    if names_inputs:
        raise OptionError("a rule with platform= or when= shares the general rule's known= and hints=; give them there")
    for kind in kinds:
        if kind not in RULES:
            raise OptionError(
                f"{kind} has no general rule to fall back to: first register one with no platform or when"
            )
