"""Other libraries' streams and tensors."""

import contextlib
import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph.errors import InputError, OptionError, suggestion

DEFAULT_STREAM = 1  # what DLPack and the driver both call the stream whose usual handle is 0

_CUDA, _PINNED = 2, 3  # DLPack's device types
_ALIGNMENT = 16  # of an argument of a GPU executable


def stream_handle(stream: Any) -> int:
    """The handle of a PyTorch stream, a CuPy stream, an object with `__cuda_stream__`, or the handle itself."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if handle is stream and hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    if isinstance(handle, bool) or not isinstance(handle, int | np.integer) or handle < 0:
        raise OptionError(f"stream must be a PyTorch or CuPy stream, or a CUDA stream handle; found {stream!r}")
    return operator.index(handle) or DEFAULT_STREAM


def is_on_gpu(value: Any) -> bool:
    return _device_type(value) == _CUDA


def is_pinned(value: Any) -> bool:
    """Whether it is host memory that a stream may still be copying into."""
    return _device_type(value) == _PINNED


def _device_type(value: Any) -> int | None:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return None
    if isinstance(value, jax.Array) and len(value.devices()) > 1:
        return None
    return int(value.__dlpack_device__()[0])


def detached(tensor: Any) -> Any:
    return tensor.detach() if hasattr(tensor, "detach") else tensor


@dataclass(frozen=True)
class Buffer:
    """Where a GPU tensor lies."""

    address: int
    shape: tuple[int, ...]
    is_contiguous: bool
    is_writable: bool

    @classmethod
    def of(cls, tensor: Any) -> "Buffer":
        interface = detached(tensor).__cuda_array_interface__
        (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
        step, is_contiguous = np.dtype(interface["typestr"]).itemsize, True
        for size, stride in reversed(list(zip(shape, interface.get("strides") or ()))):
            is_contiguous &= size <= 1 or stride == step
            step *= size
        return cls(address, shape, is_contiguous, not is_read_only)

    @property
    def suits_xla(self) -> bool:
        return self.is_contiguous and self.address % _ALIGNMENT == 0


def compact_copy(tensor: Any) -> Any:
    """A row-major, aligned copy, made by the tensor's own library on its current stream."""
    return tensor.new_empty(tensor.shape).copy_(tensor) if hasattr(tensor, "new_empty") else tensor.copy(order="C")


def check_destinations(out: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    """Checks every buffer before any is written."""
    for name, destination in out.items():
        if name not in results:
            raise InputError(f"out: the model has no output {name!r}.{suggestion(str(name), results)}")
        if not isinstance(result := results[name], jax.Array):
            raise InputError(f"out: the output {name!r} is not a numeric tensor")
        if isinstance(destination, jax.Array) or not hasattr(destination, "__dlpack__"):
            raise InputError(
                f"out[{name!r}] must be a NumPy, PyTorch or CuPy array; found {type(destination).__name__}"
            )
        if is_on_gpu(destination):
            buffer = Buffer.of(destination)
            fits, is_usable = _type_name(destination) == result.dtype.name, buffer.is_writable and buffer.is_contiguous
        else:
            view = host_view(destination)
            fits, is_usable = view.dtype == result.dtype, view.flags.writeable
        if not fits or tuple(destination.shape) != result.shape:
            raise InputError(
                f"out[{name!r}]: expected {result.dtype}{list(result.shape)}, "
                f"found {destination.dtype}{list(destination.shape)}"
            )
        if not is_usable:
            raise InputError(f"out[{name!r}] must be writable, and contiguous if it is on a GPU")


def host_view(tensor: Any) -> np.ndarray:
    """The memory of an array or a PyTorch tensor on the host."""
    if not (name := _type_name(tensor)).startswith(("bfloat", "float8")) or not hasattr(tensor, "detach"):
        return np.asarray(detached(tensor))
    torch = sys.modules["torch"]  # NumPy itself lacks these types, so PyTorch hands over only their bits
    return tensor.detach().view(torch.int16 if name == "bfloat16" else torch.uint8).numpy().view(getattr(jnp, name))


def _type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def on_its_device(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    """PyTorch exports a tensor only while its GPU is the current one."""
    device = getattr(tensor, "device", None)
    is_torch = type(device).__module__ == "torch" and getattr(device, "type", None) == "cuda"
    return sys.modules["torch"].cuda.device(device) if is_torch else contextlib.nullcontext()
