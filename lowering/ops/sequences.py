"""Sequences, which are Python lists of arrays, and optionals, which are a value or None."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..registry import lowers
from ..tracing.context import Array, NeedsSteps, is_traced, known, require
from ..tracing.interpreter import Body
from ..tracing.rolling import can_step, inline, module_for

# Past this length a body that is compiled once for each shape beats a copy of it for each element.
_MAX_UNROLLED = 16
# XLA compiles a kernel for each tensor of a sequence, so the host handles a longer one than this.
_MAX_COMPILED_LENGTH = 128
MAX_SPLIT_PARTS = 100_000
# Where no host can: under a caller's `jit`, or in a generic gradient.
MAX_TRACED_LENGTH = 1_024


def _leave_to_host_if_long(length: int) -> None:
    if length > _MAX_COMPILED_LENGTH and can_step():
        raise NeedsSteps


def passed_on(value: Any) -> Any:
    _leave_to_host_if_long(len(value) if isinstance(value, list) else 0)
    return value


def _index(position: Array, length: int, past_end: bool = False) -> Array:
    holds = (position >= -length) & (position < length + past_end)
    require(holds, f"position {{}} is out of range for a sequence of {length}", position)
    return position + length * (position < 0)


@lowers("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@lowers("SequenceConstruct")
def sequence_construct(xp: Any, *items: Array) -> list[Array]:
    return list(items)


@lowers("SequenceLength")
def sequence_length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@lowers("SequenceAt", hints=["position"])
def sequence_at(items: list[Array], position: Array) -> Array:
    if is_traced(position):
        _leave_to_host_if_long(len(items))
    if is_traced(position) and len({item.shape for item in items}) == 1:
        index = _index(position.reshape(()), len(items))
        if len(items) > _MAX_UNROLLED:  # each branch of a switch takes all the items, which is quadratic
            return jax.lax.dynamic_index_in_dim(jnp.stack(items), index, keepdims=False)
        return jax.lax.switch(index, [lambda item=item: jnp.asarray(item) for item in items])
    return items[_index(known(position).item(), len(items))]


@lowers("SequenceInsert", known=["position"], hints=["item"])
def sequence_insert(items: list[Array], item: Array, position: Array = None) -> list[Array]:
    _leave_to_host_if_long(len(items))
    index = len(items) if position is None else _index(position.item(), len(items), past_end=True)
    return [*items[:index], item, *items[index:]]


@lowers("SequenceErase", known=["position"])
def sequence_erase(items: list[Array], position: Array = None) -> list[Array]:
    _leave_to_host_if_long(len(items))
    index = _index(-1 if position is None else position.item(), len(items))
    return items[:index] + items[index + 1 :]


@lowers("ConcatFromSequence")
def concat_from_sequence(xp: Any, items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    if xp is not np:
        _leave_to_host_if_long(len(items))
        xp = module_for(items)
    return (xp.stack if new_axis else xp.concatenate)(items, axis)


@lowers("SplitToSequence", known=["sizes"])
def split_to_sequence(xp: Any, x: Array, sizes: Array = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    length = x.shape[axis]
    if sizes is not None and sizes.ndim:
        if sizes.sum() != length or (sizes < 0).any():
            raise ValueError(f"the sizes {sizes.tolist()} do not add up to {length}")
        starts: Sequence[int] = [0, *itertools.accumulate(sizes.tolist())][:-1]
    else:
        if sizes is not None and sizes < 1:
            raise ValueError(f"the size of a part must be positive, found {sizes}")
        starts = range(0, length, 1 if sizes is None else sizes.item())
    limit = MAX_TRACED_LENGTH if is_traced(x) and not can_step() else MAX_SPLIT_PARTS
    if len(starts) > limit:
        raise ValueError(f"it would make {len(starts):,} tensors; the limit is {limit:,}")
    if is_traced(x):
        _leave_to_host_if_long(len(starts))
    elif len(starts) > _MAX_COMPILED_LENGTH:
        xp, x = np, np.array(x)
    parts = xp.split(x, list(starts[1:]), axis) if starts else []
    return [part if keepdims or sizes is not None else part.squeeze(axis) for part in parts]


@lowers("SequenceMap")
def sequence_map(items: list[Array], *others: Any, body: Body) -> tuple[list[Array], ...]:
    columns = [other if isinstance(other, list) else [other] * len(items) for other in others]
    if any(len(column) != len(items) for column in columns):
        raise ValueError(f"the sequences have different lengths: {[len(items), *map(len, columns)]}")
    if len(items) > _MAX_UNROLLED and can_step():
        raise NeedsSteps
    rows = inline(lambda: [body(*inputs, iteration=np.int64(k)) for k, inputs in enumerate(zip(items, *columns))])
    return tuple([row[k] for row in rows] for k in range(len(body.graph.outputs)))


@lowers("Optional", hints=["value"])
def optional(value: Any = None, *, type: Any = None) -> Any:
    return passed_on(value)


@lowers("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@lowers("OptionalGetElement", hints=["value"])
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return passed_on(value)
