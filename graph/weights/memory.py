"""Raw memory: aligned buffers, comparison and read-only maps."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

# XLA's CPU backend uses an array in place only at this alignment.
ALIGNMENT = 64

# The kernel maps the neighbours of a page that is touched, up to a huge page.
_FAULT_REACH = 1 << 21
_MAP_LIMIT = Path("/proc/sys/vm/max_map_count")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def aligned_bytes(size: int, allocate: Callable[..., np.ndarray] = np.empty) -> np.ndarray:
    spare = allocate(size + ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % ALIGNMENT
    return spare[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """A contiguous copy in the machine's byte order."""
    if array.dtype == object:
        return array.copy()
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    copy = aligned_bytes(array.nbytes).view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def is_aligned(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0


def same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    """Compares contiguous arrays. Unlike NumPy, it builds no mask and stops at the first difference."""
    return first.nbytes == second.nbytes and not _libc.memcmp(first.ctypes.data, second.ctypes.data, first.nbytes)


def release_free_memory() -> None:
    """Gives freed memory back to the system, where the allocator is glibc's, which would keep it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def is_short_of_maps() -> bool:
    """Whether the process holds four fifths of the memory maps that Linux allows it."""
    if not _MAP_LIMIT.exists():
        return False
    return Path("/proc/self/maps").read_bytes().count(b"\n") > 0.8 * int(_MAP_LIMIT.read_text())


def map_file(descriptor: int, size: int) -> np.ndarray:
    """A file as read-only bytes, until the last view is gone. Python's own `mmap` would keep a descriptor open."""
    return np.asarray(_Map(descriptor, size))


def drop_pages(mapped: np.ndarray, start: int, stop: int) -> None:
    """Takes a range of a result of `map_file` out of resident memory. It can still be read."""
    start = max(0, start - start % mmap.PAGESIZE - _FAULT_REACH)
    _libc.madvise(mapped.ctypes.data + start, min(stop + _FAULT_REACH, len(mapped)) - start, mmap.MADV_DONTNEED)


class _Map:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # XLA's threads may outlive the interpreter
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
