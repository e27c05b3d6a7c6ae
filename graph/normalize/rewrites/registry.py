"""The table of rewrites."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ...builder import Builder
from ...errors import ModelError, UnsupportedError, blaming
from ...ir import Node, Tensor
from ...node_checks import check_attribute

Results = Tensor | Sequence[Tensor | None]
Function = TypeVar("Function", bound=Callable[..., Results])

REWRITES: dict[str, Callable[..., Results]] = {}
KEPT: set[str] = set()
LATE: set[str] = set()

_ATTRIBUTE_KINDS: dict[Any, str] = {int: "INT", float: "FLOAT", str: "STRING", list[int]: "INTS"}
_ATTRIBUTE_KINDS |= {annotation | None: kind for annotation, kind in _ATTRIBUTE_KINDS.items()}


class UnknownType(Exception):
    """The rewrite depends on a rank or dtype that inference has not proved. The node waits until it is traced."""


class UnsupportedForm(Exception):
    """The rewrite does not cover this use of the op, which the message names."""


def rewrites(*kinds: str, is_late: bool = False) -> Callable[[Function], Function]:
    """Registers a function as the definition of ops in standard ones.

    It takes a Builder, the inputs by position (None if omitted) and the attributes as keywords, and returns the
    outputs. A node that uses an input, attribute or output that the function lacks is refused. A keyword parameter
    `outputs` gets the number of the node's outputs.

    Args:
        is_late: The op is standard itself, and is rewritten only to be compiled.
    """

    def register(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(kinds, function))
        LATE.update(kinds if is_late else ())
        return function

    return register


def keep(*kinds: str) -> None:
    """Leaves these ops in the graph, for a rule of the user's own. The rewrite still serves as their function body."""
    KEPT.update(kinds)


def expand(b: Builder, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Builds the rewrite of `node` on `inputs`, and returns what replaces each of its outputs."""
    function, operands = REWRITES[node.kind], list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    definition = inspect.signature(function)
    extras = {"outputs": len(node.outputs)} if "outputs" in definition.parameters else {}
    try:
        try:
            arguments = definition.bind(b, *operands, **node.attrs, **extras)
        except TypeError as error:
            raise UnsupportedForm(f"{len(operands)} inputs and the attributes {sorted(node.attrs)} ({error})") from None
        _check_arguments(node, arguments)
        with blaming(f"{node.label} is malformed"):
            built = function(*arguments.args, **arguments.kwargs)
        results = [built] if isinstance(built, Tensor) else list(built)
        results += [None] * (len(node.outputs) - len(results))
        for position, (output, result) in enumerate(zip(node.outputs, results)):
            refuse(f"output {position} ({output.name!r})", result is None and output.name)
    except UnsupportedForm as form:
        raise UnsupportedError(f"{node.label} is not supported with {form}") from None
    return results[: len(node.outputs)]


def _check_arguments(node: Node, arguments: inspect.BoundArguments) -> None:
    """ONNX has no schema for these ops, so the rewrite's annotations stand for one."""
    for name, value in arguments.arguments.items():
        annotation = arguments.signature.parameters[name].annotation
        if value is None and annotation is Tensor:
            raise ModelError(f"{node.label} lacks its input {name!r}")
        if name in node.attrs and annotation in _ATTRIBUTE_KINDS:
            check_attribute(node, name, _ATTRIBUTE_KINDS[annotation])


def refuse(form: str, is_used: object) -> None:
    if is_used:
        raise UnsupportedForm(form)
