"""Starts JAX, chooses the device, and puts arrays on it."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax

from ..graph.errors import OptionError, SutureError
from ..lowering import Target
from ..lowering.compat import internals
from .forks import refuse_after_fork

Device = Any  # jax.Device, which has no static type
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_MEMORY_SETTINGS = (_PREALLOCATE, "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_SKIP_DRIVER_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_starting = threading.Lock()


class DeviceError(SutureError):
    """The device cannot do what was asked, such as hold the model."""


def start_jax() -> None:
    """Starts JAX so that it takes GPU memory as it needs it, unless it is running or the user has said how."""
    refuse_after_fork()
    with _starting:
        if internals.jax_has_started():
            return
        if not any(os.environ.get(name) for name in _MEMORY_SETTINGS):
            os.environ[_PREALLOCATE] = "false"
        with contextlib.nullcontext() if internals.machine_has_nvidia_gpu() else without_driver():
            jax.devices()


@contextlib.contextmanager
def without_driver() -> Iterator[None]:
    """Lets JAX's CUDA plugin load as a compiler. Otherwise it looks for a driver, prints a traceback and gives up."""
    plugin_log = logging.getLogger("jax_plugins")
    level, was_set = plugin_log.level, _SKIP_DRIVER_CHECK in os.environ
    plugin_log.setLevel(logging.ERROR)
    os.environ.setdefault(_SKIP_DRIVER_CHECK, "1")
    try:
        yield
    finally:
        plugin_log.setLevel(level)
        if not was_set:
            del os.environ[_SKIP_DRIVER_CHECK]


def choose_device(device: str | Device | None) -> Device:
    """The device for "cpu", "gpu" or "gpu:1"; by default the GPU when there is one."""
    start_jax()
    if device is None:
        return jax.local_devices()[0]
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device).partition(":")
    if platform and (index or "0").isdecimal():
        with contextlib.suppress(RuntimeError, IndexError):
            return jax.local_devices(backend=platform)[int(index or 0)]
    found = ", ".join(f"{each.platform}:{each.id}" for each in jax.local_devices())
    raise OptionError(f"there is no device {device!r}; JAX has {found}")


def target_for(device: Device, precision: str) -> Target:
    if precision not in PRECISIONS:
        raise OptionError(f"precision must be one of {', '.join(PRECISIONS)}; found {precision!r}")
    return Target.of(device, precision)


def put(values: Any, device: Device) -> Any:
    try:
        with jax.enable_x64(True):
            return jax.device_put(values, device)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise_if_out_of_memory(error, device)
        raise


def raise_if_out_of_memory(error: Exception, device: Device) -> None:
    """Turns XLA's report of too little memory into an error that says what to do."""
    cause = str(error).partition("\n")[0]
    if "RESOURCE_EXHAUSTED" in cause or "Out of memory" in cause:
        raise _too_little_memory(device, cause) from error


def check_memory(executable: jax.stages.Compiled, device: Device) -> None:
    """Refuses what can never fit. A GPU would report that only after the call has returned."""
    if (limit := (device.memory_stats() or {}).get("bytes_limit")) and (use := executable.memory_analysis()):
        needed = (
            use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes + use.temp_size_in_bytes
        )
        if needed > limit:
            raise _too_little_memory(device, f"a call needs {needed / 1e9:.1f} GB, and JAX may use {limit / 1e9:.1f}")


def _too_little_memory(device: Device, cause: str) -> DeviceError:
    return DeviceError(
        f"{device} has too little memory ({cause}). Use a smaller batch or precision='bfloat16', or free what "
        "other libraries hold. `suture compile` tells how much a batch needs."
    )
