"""Updates a weight and its optimizer's moments together. XLA would read the gradient or the moments again for each."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
from jax.extend.core import Literal

from ....graph.epilogue import Step
from ....graph.processor import host_processor
from ...compat import internals

State = TypeVar("State")

_KINDS = {"add": "Add", "div": "Div", "mul": "Mul", "sqrt": "Sqrt", "sub": "Sub"}
# A smaller array is still in the cache for XLA's next kernel, and a smaller state does not earn back generating one.
MIN_SIZE, MIN_STATE_SIZE = 1 << 16, 1 << 24
_MAX_STEPS = 48


def in_one_pass(advance: Callable[..., State], state: State, *others: Any) -> State:
    """`advance(state, *others)`, which returns a state of the same types. It has no gradient, and needs one device."""
    old, structure = jax.tree.flatten(state)
    if not host_processor().has_kernels or sum(leaf.size for leaf in old) < MIN_STATE_SIZE:
        return advance(state, *others)
    traced = jax.make_jaxpr(advance)(state, *others)
    if (jaxpr := internals.inlined(traced.jaxpr)) is None:
        return advance(state, *others)
    makers = {each.outvars[0]: each for each in jaxpr.eqns if _kind(each)}
    chains = [chain for chain in _chains(jaxpr, makers) if len(chain[1]) > 1 and len(chain[0]) <= _MAX_STEPS]
    operands = list(dict.fromkeys(x for chain, _ in chains for each in chain for x in _read(each) if x not in makers))
    wider = jaxpr.replace(outvars=[*jaxpr.outvars, *operands])
    values = jax.core.eval_jaxpr(wider, traced.consts, *jax.tree.leaves((state, others)))
    new, known = list(values[: len(old)]), dict(zip(operands, values[len(old) :]))
    tables: dict[Hashable, Any] = {}
    for chain, places in chains:  # XLA drops its own kernels for these
        ends = [(jaxpr.invars[place], jaxpr.outvars[place]) for place in places]
        for place, value in zip(places, _launch(chain, ends, known, tables)):
            new[place] = value
    return jax.tree.unflatten(structure, new)


def _kind(equation: Any) -> str | None:
    name, result = equation.primitive.name, equation.outvars[0].aval if equation.outvars else None
    kind = "Mul" if name == "integer_pow" and equation.params["y"] == 2 else _KINDS.get(name)
    if not kind or result is None or result.dtype != np.float32 or result.size < MIN_SIZE:
        return None
    arrays = [x for x in equation.invars if x.aval.shape]
    return kind if all(x.aval.shape == result.shape and not isinstance(x, Literal) for x in arrays) else None


def _read(equation: Any) -> list[Any]:
    return [x for x in equation.invars if not isinstance(x, Literal)]


def _chains(jaxpr: Any, makers: dict[Any, Any]) -> list[tuple[list[Any], list[int]]]:
    """Each set of elementwise equations that lead to results, and the places of those."""
    order = {variable: k for k, variable in enumerate(makers)}
    links = nx.DiGraph([(x, y) for y, each in makers.items() for x in _read(each) if x in makers])
    places = {y: place for place, y in enumerate(jaxpr.outvars) if not isinstance(y, Literal)}
    chains = []
    for joined in nx.weakly_connected_components(links):
        ends = [y for y in joined if y in places]
        needed = set(ends).union(*(nx.ancestors(links, y) for y in ends))
        chains.append(
            ([makers[y] for y in sorted(needed, key=order.__getitem__)], sorted(map(places.__getitem__, ends)))
        )
    return chains


def _launch(
    chain: Sequence[Any], ends: list[tuple[Any, Any]], known: dict[Any, Any], tables: dict[Hashable, Any]
) -> Any:
    """`ends` pairs each result with the array of the old state that it replaces."""
    from .generated.elementwise import elementwise

    def key(x: Any) -> Hashable:
        return np.float32(x.val).tobytes() if isinstance(x, Literal) else x

    read = {key(x): x for each in chain for x in each.invars if isinstance(x, Literal) or x in known}
    scalars, arrays = (tuple(name for name, x in read.items() if bool(x.aval.shape) == is_array) for is_array in (0, 1))
    if scalars not in tables:
        values = [known[name] if name in known else np.float32(read[name].val) for name in scalars]
        tables[scalars] = jnp.array(values, np.float32)
    positions = {name: k for k, name in enumerate([*scalars, *arrays, *(each.outvars[0] for each in chain)])}
    steps = []
    for each in chain:
        operands = each.invars * (2 if each.primitive.name == "integer_pow" else 1)
        steps.append(Step(str(_kind(each)), tuple(positions[key(x)] for x in operands)))
    over = {arrays.index(old): k for k, (old, _) in enumerate(ends) if old in arrays}
    results = tuple(positions[new] for _, new in ends)
    return elementwise(tables[scalars], [known[name] for name in arrays], tuple(steps), results, over)
