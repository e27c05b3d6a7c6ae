"""The one place where XLA is asked to compile."""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from ..lowering import Target
from .cache import Cache
from .devices import Device

MAX_EXECUTABLES = 64

logger = logging.getLogger("suture")


class Compiler:
    """Compiles pure functions for one device, and keeps the executables that were used last.

    Attributes:
        executables: May be replaced with the cache of another compiler whose `settings` are equal.
    """

    def __init__(self, device: Device, target: Target) -> None:
        self.device = device
        self.target = target
        self.compile_count = 0
        self.executables: Cache[Any] = Cache(MAX_EXECUTABLES)

    @property
    def settings(self) -> Hashable:
        """All that an executable depends on, besides the function and its argument types."""
        return self.device, self.target

    def call(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        """Runs `function(*arguments)` as an executable. `key` must tell the function and its argument types apart."""
        with jax.enable_x64(True):
            results = self.executables.get(key, lambda: self._compile(function, arguments, donate))(*arguments)
        # On CPU the executable reads the caller's arrays in place, so it must end before the caller goes on.
        return jax.block_until_ready(results) if self.target.platform == "cpu" else results

    def _compile(self, function: Callable[..., Any], arguments: Sequence[Any], donate: Sequence[int]) -> Any:
        started = time.perf_counter()
        with jax.default_device(self.device):
            # A new function each time, since JAX keeps what it has traced for as long as the function lives.
            traced = jax.jit(lambda *values: function(*values), donate_argnums=donate).trace(*arguments)
            executable = traced.lower().compile()
        self.compile_count += 1
        logger.info("compiled executable %d in %.2f s", self.compile_count, time.perf_counter() - started)
        return executable


def signature(*values: Any) -> Hashable:
    """The structure, shapes and dtypes of pytrees of arrays."""
    leaves, structure = jax.tree.flatten(values)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
