"""The one place where XLA is asked to compile."""

import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import jax

from ...graph.gc_pause import collector_paused
from ...graph.weights.files import replacing, writing
from ...graph.weights.memory import is_short_of_maps, release_free_memory
from ...lowering import Target, compat
from ..cache import Cache
from ..devices import Device, check_memory, raise_if_out_of_memory
from . import disk_cache
from .workspace import InWorkspace, Workspace
from .xla_options import equations, tuning_options

MAX_EXECUTABLES = 64

logger = logging.getLogger("suture")


class Compiler:
    """Compiles pure functions for one device, and keeps the executables that were used last.

    Args:
        deterministic: Leaves out the GPU kernels whose results vary from run to run.
        dump_dir: A folder for each executable's StableHLO and optimized HLO.
        borrows: Whether arguments may be memory that the caller will write to. If not, a call returns before it ends.

    Attributes:
        executables: May be replaced with the cache of another compiler whose `settings` are equal.
        compile_count: How many executables were made, those read from the disk cache included.
    """

    def __init__(
        self,
        device: Device,
        target: Target,
        deterministic: bool = False,
        dump_dir: str | os.PathLike[str] | None = None,
        borrows: bool = True,
    ) -> None:
        self.device = device
        self.target = target
        self.deterministic = deterministic
        self.compile_count = 0
        self.executables: Cache[Any] = Cache(MAX_EXECUTABLES)
        self._waits = borrows and target.platform == "cpu"
        self._counting = threading.Lock()
        self._dump_numbers, self._tuned_numbers = itertools.count(), itertools.count()
        self.dump_dir = None if dump_dir is None else Path(dump_dir)

    @property
    def settings(self) -> Hashable:
        """All that an executable depends on, besides the function and its argument types."""
        return self.device, self.target, self.deterministic

    def next_dump_dir(self) -> Path | None:
        """The folder for the passes of one more tuned graph."""
        return self.dump_dir and self.dump_dir / f"tuned-{next(self._tuned_numbers):02}"

    def call(self, key: Hashable, function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
        """Runs `function(*arguments)` as an executable. `key` must tell the function and its argument types apart."""
        try:
            executable = self.executables.get(key, self.compile, function, arguments, donate)
            with jax.enable_x64(True):
                results = executable(*arguments)
            # On CPU the executable reads the caller's arrays in place, so it must end before the caller goes on.
            # Its results are all ready at once, so the first tells for the rest.
            if self._waits and (leaves := jax.tree_util.default_registry.flatten(results)[0]):
                leaves[0].block_until_ready()
            return results
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise_if_out_of_memory(error, self.device)
            raise

    @collector_paused()
    def compile(
        self, function: Callable[..., Any], arguments: Sequence[Any], donate: Sequence[int] = (), **options: Any
    ) -> Any:
        """The executable for `function`, with any further `options` for XLA.

        The arguments may be abstract, and then placed on a GPU that this machine lacks.
        """
        # Each CPU kernel takes three memory maps, and XLA aborts when there are none left.
        while is_short_of_maps() and self.executables.drop_oldest():
            pass
        started, stem = time.perf_counter(), f"executable-{next(self._dump_numbers):02}"
        is_present = self.device in jax.local_devices() or self.device.platform == "cpu"
        with jax.enable_x64(True), jax.default_device(self.device if is_present else None):
            # A new function each time, since JAX keeps what it has traced for as long as the function lives.
            # A donated argument that is never read still lends its memory to a result.
            jitted = jax.jit(lambda *values: function(*values), donate_argnums=tuple(donate), keep_unused=bool(donate))
            found = list(equations((traced := jitted.trace(*arguments)).jaxpr.jaxpr))
            workspace = Workspace.suiting(found, self.device) if self._waits and not donate else None
            lowered = (workspace.trace(jitted, arguments) if workspace else traced).lower()
            self._dump(f"{stem}.stablehlo.mlir", lambda: lowered.as_text(debug_info=True))
            options |= compat.compiler_options(self.target.platform, self.deterministic)
            options = tuning_options(found, self.target, trains=bool(donate)) | options
            can_be_kept = is_present and _is_on_one_device(arguments)
            executable = (
                self._load_or_compile(lowered, options) if can_be_kept else compat.compile_lowered(lowered, options)
            )
        self._dump(f"{stem}.optimized.hlo", executable.as_text)
        if is_present:
            check_memory(executable, self.device)
        if time.perf_counter() - started > 1:  # a long compile leaves hundreds of megabytes behind
            release_free_memory()
        with self._counting:
            self.compile_count += 1
        logger.info("compiled executable %d in %.2f s", self.compile_count, time.perf_counter() - started)
        return InWorkspace(executable, workspace) if workspace else executable

    def _load_or_compile(self, lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
        disk = disk_cache.DiskCache.configured()
        if disk is None or (key := disk_cache.cache_key(lowered, options, self.device)) is None:
            return compat.compile_lowered(lowered, options)
        if (executable := disk.load(key, lowered, self.device)) is not None:
            logger.info("read the executable from the disk cache")
            return executable
        started = time.perf_counter()
        executable = compat.compile_lowered(lowered, options)
        if time.perf_counter() - started >= disk_cache.MIN_COMPILE_SECONDS:
            disk.store(key, executable)
        return executable

    def _dump(self, name: str, text: Callable[[], str | None]) -> None:
        if self.dump_dir is None:
            return
        with writing(self.dump_dir):
            self.dump_dir.mkdir(parents=True, exist_ok=True)
        with replacing(self.dump_dir / name) as file:
            file.write((text() or "").encode())


def _is_on_one_device(arguments: Any) -> bool:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
    return all(sharding is None or sharding.num_devices == 1 for sharding in shardings)


def signature(*values: Any) -> Hashable:
    """The structure, shapes and dtypes of pytrees of arrays."""
    leaves, structure = jax.tree.flatten(values)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
