"""The ops between products that XLA does in several passes over memory."""

import math
from typing import Any

import jax
import numpy as np

from . import functions
from .code import F32, I8, Value, vector
from .threads import Kernel, launch, processor, threads_for

_TASK_SIZE = 1 << 14


def layer_normalization(x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    """Along the last axis."""
    columns, lanes = x.shape[-1], processor().lanes
    rows, height = x.size // columns, max(_TASK_SIZE // columns, 1)
    operands, result = [x, scale, bias, np.float32(epsilon)], jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(_normalize, lanes, operands, result, [rows, columns, height], -(-rows // height), threads_for(x.size))


def _normalize(f: Kernel, lanes: int) -> None:
    (x, scale, bias, epsilon, y), (rows, columns, height) = f.buffers, f.sizes

    def mean_of(term: Any, start: Value) -> Value:
        total, first = f.constant(0, F32), f.constant(0)
        for width in (4 * lanes, 1):  # four registers, so that no sum waits for the one before
            last = columns - columns % width
            with f.carrying(first, last, width, [f.constant(0, vector(F32, width))]) as (column, sums):
                sums[0] += term(f.load(start + 4 * column, F32, width))
            total, first = total + sums[0].across(), last
        return total / columns.cast("sitofp", F32)

    for task in f.tasks():
        for row in f.range(task * height, ((task + 1) * height).at_most(rows)):
            offset = 4 * row * columns
            mean = mean_of(lambda values: values, x + offset)
            variance = mean_of(lambda values, mean=mean: (values - mean) * (values - mean), x + offset)
            inverse = 1 / f.elementwise("sqrt", variance + f.load(epsilon, F32))
            for column, width in f.vectors(0, columns, lanes):
                value, factor, term = (f.load(start + 4 * column, F32, width) for start in (x + offset, scale, bias))
                f.store(y + offset + 4 * column, ((value - mean) * inverse).times_plus(factor, term))


def extremes(x: Any) -> Any:
    """A few values among which are the lowest and the highest of `x` and zero, and a NaN unless all are finite."""
    tasks = -(-x.size // _TASK_SIZE)
    result = jax.ShapeDtypeStruct((tasks, 2), x.dtype)
    return launch(_extremes, processor().lanes, [x], result, [x.size], tasks, threads_for(x.size / 4))


def _extremes(f: Kernel, lanes: int) -> None:
    (x, y), (size,) = f.buffers, f.sizes
    for task in f.tasks():
        start, stop = task * _TASK_SIZE, ((task + 1) * _TASK_SIZE).at_most(size)
        width = 2 * lanes  # the last vector overlaps the one before, so `x` must have this many
        with f.carrying(start, stop, width, [f.constant(0, vector(F32, width))] * 3) as (index, found):
            values = f.load(x + 4 * index.at_most(size - width), F32, width)
            found[:] = found[0].at_most(values), found[1].at_least(values), values.times_plus(0, found[2])
        for k, choose in enumerate((Value.at_most, Value.at_least)):
            f.store(y + 8 * task + 4 * k, (found[k] + found[2]).across(choose) + found[2].across())


def quantize(x: Any, scale: Any, zero: Any) -> Any:
    """To the bytes of `zero`'s type, with one scale."""
    variant, result = (processor().lanes, np.dtype(zero.dtype)), jax.ShapeDtypeStruct(x.shape, zero.dtype)
    return launch(
        _quantize, variant, [x, scale, zero], result, [x.size], math.ceil(x.size / _TASK_SIZE), threads_for(x.size / 2)
    )


def _quantize(f: Kernel, variant: tuple[int, np.dtype]) -> None:
    (x, scale, zero, y), (size,), (lanes, dtype) = f.buffers, f.sizes, variant
    tables = f.load(scale, F32), functions.load_widened(zero, dtype)
    for task in f.tasks():
        for index, width in f.vectors(task * _TASK_SIZE, ((task + 1) * _TASK_SIZE).at_most(size), 4 * lanes):
            codes = functions.quantize(f.load(x + 4 * index, F32, width), *tables, is_signed=dtype == np.int8)
            f.store(y + index, codes.cast("trunc", I8))
