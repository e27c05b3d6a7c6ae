"""Memory that CPU executables keep for their large temporaries.

XLA takes fresh memory for them in each call, and faulting it in can take longer than the kernel that fills it. But it
also puts temporaries where a result will be written later. So the executable gets a few donated buffers, and ends by
returning them with whatever they hold.
"""

import collections
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..devices import Device

MIN_BYTES, _MAX_BYTES = 2 << 20, 256 << 20
# A layer's input, its result, a residual, and one to spare. Only the pages that are used take memory.
_BUFFERS = 4
_MAX_AWAITED = 32

_by_size: weakref.WeakValueDictionary[tuple[Device, int], "Workspace"] = weakref.WeakValueDictionary()


class Workspace:
    """A set of buffers for each call that runs at the same time. Executables that need one size share them."""

    def __init__(self, device: Device, size: int) -> None:
        self._type = jax.ShapeDtypeStruct((size,), np.uint8, sharding=jax.sharding.make_single_device_sharding(device))
        self._fresh = jax.jit(functools.partial(_unwritten, self._type), out_shardings=self._type.sharding)
        self._idle: collections.deque[list[jax.Array]] = collections.deque()

    @classmethod
    def suiting(cls, equations: Sequence[Any], device: Device) -> "Workspace | None":
        """One for a function that calls generated kernels, if their results are large."""
        results = (
            x.aval
            for each in equations
            if each.params.get("target_name", "").startswith("suture_")
            for x in each.outvars
        )
        sizes = (math.prod(each.shape) * each.dtype.itemsize for each in results)
        size = max((each for each in sizes if MIN_BYTES <= each <= _MAX_BYTES), default=0)
        if not size:
            return None
        key = device, 1 << (size - 1).bit_length()
        return _by_size.setdefault(key, cls(*key))

    def trace(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """`function`, with the buffers as a first argument and a last result."""

        def with_buffers(_: Any, *values: Any) -> Any:
            results = function(*values)
            return results, _unwritten(self._type, *jax.tree.leaves(results)[:_MAX_AWAITED])

        return jax.jit(with_buffers, donate_argnums=0, keep_unused=True).trace([self._type] * _BUFFERS, *arguments)

    def call(self, executable: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = self._fresh()
        results, buffers = executable(buffers, *arguments)
        buffers[0].block_until_ready()  # or another thread's call would wait for this one
        self._idle.append(buffers)
        return results


def _unwritten(buffer: jax.ShapeDtypeStruct, *awaited: jax.Array) -> list[jax.Array]:
    from ...lowering.kernels.cpu.generated.threads import unwritten

    return [unwritten(buffer, number, awaited) for number in range(_BUFFERS)]


class InWorkspace:
    """An executable from `Workspace.trace`, as the function that it was made from."""

    def __init__(self, executable: jax.stages.Compiled, workspace: Workspace) -> None:
        self._executable, self._workspace, self.out_info = executable, workspace, executable.out_info[0]

    def __call__(self, *arguments: Any) -> Any:
        return self._workspace.call(self._executable, arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executable, name)
