"""The few calls of CUDA's driver that order one stream with another. PyTorch, CuPy and XLA all share its context."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from ..devices import DeviceError

_NOT_READY = 600
_DISABLE_TIMING = 2
_Handle = ctypes.c_void_p


class Driver:
    """One GPU's primary context. Streams and events are raw handles."""

    def __init__(self, ordinal: int, library: Any = None) -> None:
        self._library = library or ctypes.CDLL("libcuda.so.1")
        device, self._context = ctypes.c_int(), _Handle()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.pointer(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.pointer(self._context), device)

    def record(self, stream: int) -> int:
        """A new event that completes with the work that is now on `stream`. The caller destroys it."""
        event = _Handle()
        with self._current():
            self._call("cuEventCreate", ctypes.pointer(event), _DISABLE_TIMING)
            self._call("cuEventRecord", event, _Handle(stream))
        return event.value or 0

    def order(self, stream: int, after: int) -> None:
        """Makes `stream` wait for the work that is now on `after`, without blocking the host."""
        event = self.record(after)
        with self._current():
            self._call("cuStreamWaitEvent", _Handle(stream), _Handle(event), 0)
        self.destroy(event)  # the wait stays in force

    def is_done(self, event: int) -> bool:
        with self._current():
            return self._call("cuEventQuery", _Handle(event)) != _NOT_READY

    def wait(self, event: int) -> None:
        with self._current():
            self._call("cuEventSynchronize", _Handle(event))

    def destroy(self, event: int) -> None:
        with self._current():
            self._call("cuEventDestroy_v2", _Handle(event))

    def synchronize(self, stream: int) -> None:
        with self._current():
            self._call("cuStreamSynchronize", _Handle(stream))

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        with self._current():
            addresses = ctypes.c_uint64(destination), ctypes.c_uint64(source)
            self._call("cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(size), _Handle(stream))

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.pointer(_Handle()))

    def _call(self, name: str, *arguments: Any) -> int:
        status = getattr(self._library, name)(*arguments)
        if status not in (0, _NOT_READY):
            raise DeviceError(f"{name} failed with CUDA error {status}")
        return status


@functools.cache
def driver_for(ordinal: int) -> Driver:
    return Driver(ordinal)
