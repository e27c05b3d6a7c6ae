"""Chooses the device, and puts arrays on it."""

from typing import Any

import jax

from ..graph.errors import OptionError
from ..lowering import Target

Device = Any  # jax.Device, which has no static type
PRECISIONS = ("float32", "tf32")


def choose_device(device: str | Device | None) -> Device:
    """The device for "cpu", "gpu" or "gpu:1"; by default the GPU when there is one."""
    if device is None:
        return jax.local_devices()[0]
    if not isinstance(device, str):
        return device
    platform, _, index = device.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        found = ", ".join(f"{each.platform}:{each.id}" for each in jax.local_devices())
        raise OptionError(f"there is no device {device!r}; JAX has {found}") from None


def target_for(device: Device, precision: str) -> Target:
    if precision not in PRECISIONS:
        raise OptionError(f"precision must be one of {', '.join(PRECISIONS)}; found {precision!r}")
    return Target(device.platform, precision)


def put(values: Any, device: Device) -> Any:
    with jax.enable_x64(True):
        return jax.device_put(values, device)
