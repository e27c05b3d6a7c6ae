"""Files that hold weights: mapped for reading, and replaced whole when written."""

import contextlib
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import ModelError, StorageError


class DataFile:
    """An open, mapped file. It stays readable when its name is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._current_version()
        self.size = self._version[0]
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if self.size else b""

    def view(self, offset: int, length: int) -> memoryview:
        self._check_unchanged()
        return memoryview(self._map)[offset : offset + length]

    def read(self, offset: int, length: int) -> bytes:
        """A copy of a range. Unlike reading a view, it leaves no pages resident."""
        self._check_unchanged()
        return os.pread(self._descriptor, length, offset)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise ModelError(f"{self.path} was overwritten in place after it was loaded; load it again")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary.unlink(missing_ok=True)
