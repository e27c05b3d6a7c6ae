"""What If, Loop and Scan share: subgraphs traced once for XLA's control flow, and the way out when they do not fit."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Tensor
from ...graph.errors import InputError
from ...graph.ir import SUTURE_DOMAIN
from .context import Array, NeedsSteps, NeedsValue, current, is_traced, known, tracing
from .interpreter import Body
from .program import Verdicts

Result = TypeVar("Result")

_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}


class Irregular(Exception):
    """XLA's control flow does not suit this node, mostly because shapes differ between runs of a subgraph."""


def can_step() -> bool:
    """Whether the host could take over the current node."""
    trace = current()
    return trace.has_host and all(node.kind in _CONTROL_FLOW for node in trace.nesting[:-1])


def is_differentiated() -> bool:
    return any(node.domain == SUTURE_DOMAIN for node in current().nesting)


def rolled(attempt: Callable[[], Result], body: Body) -> Result | None:
    """The result of `attempt`, or None if the rule must call its subgraphs one run at a time."""
    if not body.is_traceable:
        return None
    try:
        return attempt()
    except Irregular:
        if can_step():
            raise NeedsSteps from None
        return None


def inline(attempt: Callable[[], Result]) -> Result:
    """The result of calling subgraphs in this trace. One that has cuts is better run by itself, and never resumed."""
    try:
        return attempt()
    except NeedsValue:
        if can_step():
            raise NeedsSteps from None
        raise


def traced_once(function: Callable[..., Any], body: Body, *examples: Any) -> tuple[Callable[..., Any], Any, Verdicts]:
    """`function`, which calls `body`, made to return its checks too; and the types of both for such arguments."""
    outer = current()

    def checked(*arguments: Any) -> tuple[Any, Verdicts]:
        with tracing(dataclasses.replace(outer, checks=None if outer.checks is None else [], answers=[])) as inner:
            return jax.tree.map(jnp.asarray, function(*arguments)), Verdicts.of(inner.checks or ())

    while True:
        jitted = jax.jit(lambda *arguments: checked(*arguments))
        try:
            types, verdicts = jitted.eval_shape(*examples)
            return jitted, types, verdicts
        except NeedsValue as need:
            asked = [tensor for tensor in body.graph.captures() if body.outer[tensor] is need.value]
            if not asked:
                raise Irregular from None
            body.outer = ChainMap(dict.fromkeys(asked, known(need.value)), body.outer)  # the same in every run
        except (NeedsSteps, InputError):  # the error stands only if this subgraph is ever run
            raise Irregular from None


def check_same_types(first: Any, second: Any) -> None:
    def types(tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    if types(first) != types(second):
        raise Irregular


def module_for(values: Sequence[Array]) -> Any:
    """NumPy where the host drives a loop, since JAX would compile for each new shape."""
    return jnp if any(map(is_traced, values)) else np


def stack(items: Sequence[Array], declared: Tensor) -> Array:
    """A scan output. With no iteration to show its shape, sizes that the model leaves open are zero."""
    if items:
        return module_for(items).stack(items)
    sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return np.zeros([0, *sizes], declared.dtype or np.float32)
