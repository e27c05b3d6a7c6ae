"""Several elementwise results in one pass over their operands. XLA's CPU kernels have one result each."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from .....graph.epilogue import Step
from .code import F32
from .functions import apply_steps
from .threads import Kernel, launch, processor, threads_for

_TASK_SIZE = 1 << 14
_BYTES_AHEAD = 2048


def elementwise(
    scalars: Any, arrays: Sequence[Any], steps: tuple[Step, ...], results: tuple[int, ...], over: Mapping[int, int]
) -> Sequence[Any]:
    """All are float32. A position counts through the `scalars`, the `arrays` and the `steps`.

    Args:
        results: The positions of the values to return.
        over: For some of the arrays, which result is written over it.
    """
    size, types = arrays[0].size, [jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)] * len(results)
    variant, aliases = (processor().lanes, len(scalars), steps, results), {1 + k: to for k, to in over.items()}
    work = -(-size // _TASK_SIZE), threads_for(size)
    return launch(_elementwise, variant, [scalars, *arrays], types, [size], *work, aliases)


def _elementwise(f: Kernel, variant: tuple[int, int, tuple[Step, ...], tuple[int, ...]]) -> None:
    (lanes, count, steps, results), (table, *buffers), (size,) = variant, f.buffers, f.sizes
    arrays, targets = buffers[: -len(results)], buffers[-len(results) :]
    scalars = [f.load(table + 4 * k, F32) for k in range(count)]
    for task in f.tasks():
        start, stop = task * _TASK_SIZE, ((task + 1) * _TASK_SIZE).at_most(size)
        whole = stop - stop % lanes  # vectors must not overlap, since they are written in place
        for width, first, last in ((lanes, start, whole), (1, whole, stop)):
            for offset in f.range(4 * first, 4 * last, 4 * width):
                operands = [*(x.spread(width) for x in scalars), *(f.load(x + offset, F32, width) for x in arrays)]
                values = apply_steps(steps, operands)
                for target, position in zip(targets, results):
                    f.store(target + offset, values[position])
                for array in arrays:
                    f.prefetch(array + offset + _BYTES_AHEAD)
