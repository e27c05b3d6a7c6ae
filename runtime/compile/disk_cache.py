"""Executables kept between processes. Loading one runs its code, so only the user may write where they are."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from ...graph.errors import StorageError
from ...graph.weights.files import replacing
from ...lowering.compat.internals import hidden_arguments
from ..devices import Device

FOLDER_VARIABLE = "SUTURE_CACHE"
MAX_BYTES = 1 << 30
MIN_COMPILE_SECONDS = 0.5

_ENTRY_NAMES = "[0-9a-f]" * 64 + ".xla"
_DIGEST_SIZE = 32

logger = logging.getLogger("suture")


class DiskCache:
    """A folder of executables, of which those used last are kept. Whatever goes wrong in it costs only a compile."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def configured(cls) -> DiskCache | None:
        """The cache that `SUTURE_CACHE` names, or the one among the user's caches. None if it is "off"."""
        setting = os.environ.get(FOLDER_VARIABLE)
        if setting in ("off", "0"):
            return None
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = Path(setting or Path(caches, "suture", "executables"))
        return cls(folder) if setting or folder.is_absolute() else None

    def load(self, key: str, lowered: jax.stages.Lowered, device: Device) -> jax.stages.Compiled | None:
        path = self._folder / f"{key}.xla"
        try:
            if not self._is_private():
                return None
            with path.open("rb") as file:
                if not _only_user_writes(os.fstat(file.fileno())):
                    return None
                digest, content = file.read(_DIGEST_SIZE), file.read()
            if digest != _digest(key, content):
                return None
            executable = serialize_executable.deserialize_and_load(
                zlib.decompress(content), lowered.in_tree, lowered.out_tree, device.client, [device]
            )
        except (OSError, jax.errors.JaxRuntimeError):
            return None
        with contextlib.suppress(OSError):
            path.touch()
        return executable

    def store(self, key: str, executable: jax.stages.Compiled) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not self._is_private():
                return
            content = zlib.compress(serialize_executable.serialize(executable)[0], 1)
            with replacing(self._folder / f"{key}.xla") as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(_digest(key, content) + content)
            self._evict()
        except (OSError, StorageError, ValueError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
            logger.info("the executable was not kept in %s: %s", self._folder, error)

    def _is_private(self) -> bool:
        if not (private := _only_user_writes(self._folder.stat())):
            _warn_once(f"executables are not cached, since other users can write to {self._folder}")
        return private

    def _evict(self) -> None:
        entries = [(path.stat(), path) for path in self._folder.glob(_ENTRY_NAMES)]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > MAX_BYTES:
                path.unlink(missing_ok=True)


def cache_key(lowered: jax.stages.Lowered, options: Mapping[str, Any], device: Device) -> str | None:
    """A digest of all that decides the executable: the module, how it is called, the compiler and the hardware."""
    if (hidden := hidden_arguments(lowered)) is None:
        return None
    kept, constants = hidden
    facts = (
        kept,
        [hashlib.sha256(np.asarray(each).tobytes()).digest() for each in constants],
        jax.tree.leaves(lowered.args_info),
        jax.tree.leaves(lowered.out_info),
        sorted(options.items()),
        (device.platform, device.id, device.device_kind, device.client.platform_version),
        os.environ.get("XLA_FLAGS"),
        sorted((name, value) for name, value in jax.config.values.items() if "optimization" in name or "xla" in name),
        _installation(device.platform),
    )
    return hashlib.sha256((repr(facts) + lowered.as_text()).encode()).hexdigest()


@functools.cache
def _installation(device_platform: str) -> tuple[Any, ...]:
    versions = [jax.__version__, jax.lib.__version__, platform.python_version()]
    if device_platform == "gpu":
        packages = (f"{each.name} {each.version}" for each in importlib.metadata.distributions())
        versions += sorted(name for name in packages if name.startswith(("nvidia", "jax")))
    return versions, platform.machine(), _processor()


def _processor() -> Any:
    """XLA compiles for this processor's instructions, and splits work by its number of cores."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return platform.node(), os.cpu_count()
    traits = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))]
    return traits, len(os.sched_getaffinity(0))


def _only_user_writes(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
