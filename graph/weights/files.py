"""Files that hold weights: copied or mapped for reading, and replaced whole when written."""

import contextlib
import errno
import os
import stat
import uuid
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import ModelError, StorageError
from . import memory

# How much of one model's files is copied. A copy is safe from whoever overwrites the file.
COPIED_BYTES = 32 << 20

_MAX_DESCRIPTORS = 64
_SAMPLE_BYTES = 64
_descriptors: set[int] = set()


class DataFile:
    """The bytes of a file, held in memory.

    Attributes:
        data: The bytes, for whoever keeps using them.
        scratch: The same bytes, for whoever reads them once and then calls `release`.
    """

    def __init__(self, content: bytes | np.ndarray, path: Path | None = None) -> None:
        self.path = path
        self.data = self.scratch = np.frombuffer(content, np.uint8)

    def watch(self, start: int, stop: int) -> None:
        """Notes that this range is one tensor."""

    def release(self, start: int, stop: int) -> None:
        """Ends a reading of this range of `scratch`, and raises if what was read cannot be trusted."""

    def check(self) -> None:
        """Raises if the bytes are no longer those that were opened."""


class MappedFile(DataFile):
    """A mapped file. It stays readable when its name is replaced or deleted, but not when it is written in place."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self.path = path
        self._status = os.fstat(descriptor)
        self._has_changed = False
        self._touched_ns = self._status.st_ctime_ns
        self._samples: dict[int, bytes] = {}
        # Two maps, so that releasing what one reader has touched takes no page from a running session.
        self.data = memory.map_file(descriptor, self._status.st_size)
        self.scratch = memory.map_file(descriptor, self._status.st_size)
        # A descriptor follows the file through renames, but a process has few. Further files are watched by name.
        self._watched: int | Path = path.resolve()
        if len(_descriptors) < _MAX_DESCRIPTORS:
            self._watched = os.dup(descriptor)
            _descriptors.add(self._watched)
            weakref.finalize(self, _close, self._watched)

    @property
    def has_changed(self) -> bool:
        try:
            now = os.stat(self._watched)
        except OSError:
            return self._has_changed
        if not self._has_changed and (now.st_ctime_ns != self._touched_ns or version(now) != version(self._status)):
            # A writer can put the modification time back, as `cp -p` does. Nobody can put back the time of the last
            # change, but a rename or a link moves it too, so the samples decide.
            if os.path.samestat(now, self._status):
                self._has_changed = version(now) != version(self._status) or not self._has_same_samples()
            self._touched_ns = now.st_ctime_ns
        return self._has_changed

    def watch(self, start: int, stop: int) -> None:
        if start not in self._samples:
            for offset in (start, (start + stop) // 2, max(start, stop - _SAMPLE_BYTES)):
                self._samples[offset] = self._sample(offset)

    def _has_same_samples(self) -> bool:
        return all(self._sample(offset) == sample for offset, sample in list(self._samples.items()))

    def _sample(self, offset: int) -> bytes:
        """Through a descriptor if there is one, since a fault in a map reads far ahead."""
        if isinstance(self._watched, int):
            return os.pread(self._watched, _SAMPLE_BYTES, offset)
        sample = self.scratch[offset : offset + _SAMPLE_BYTES].tobytes()
        memory.drop_pages(self.scratch, offset, offset)
        return sample

    def release(self, start: int, stop: int) -> None:
        memory.drop_pages(self.scratch, start, stop)
        self.check()

    def check(self) -> None:
        if self.has_changed:
            raise ModelError(f"{self.path} was overwritten in place while its weights were mapped; load it again")


def _close(descriptor: int) -> None:
    _descriptors.discard(descriptor)
    os.close(descriptor)


def version(status: os.stat_result) -> tuple[int, ...]:
    """What tells a file, and its content, from another."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


_mapped: weakref.WeakValueDictionary[tuple[int, ...], MappedFile] = weakref.WeakValueDictionary()


class Opener:
    """Opens the files of one model. It copies them until `copied_bytes` are spent, and maps the others."""

    def __init__(self, copied_bytes: int | None = None) -> None:
        self._left = COPIED_BYTES if copied_bytes is None else copied_bytes

    def open(self, path: Path) -> DataFile:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise OSError(errno.EINVAL, "it is a folder" if path.is_dir() else "it is not a regular file")
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size <= self._left:
                self._left -= status.st_size
                return DataFile(file.read(), path)
            key = *version(status), status.st_ctime_ns
            return _mapped.get(key) or _mapped.setdefault(key, MappedFile(file.fileno(), path))


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, only once it is whole."""
    temporary = temporary_path(path, "partial")
    with writing(path):
        try:
            with creating(temporary, like=path) as file:
                yield file
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raises now what `replacing` would, for a caller that has long work to do first."""
    with writing(path):
        if not path.parent.is_dir():
            raise OSError(errno.ENOENT, "its folder is missing")
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a folder")
        trial = temporary_path(path, "partial")
        try:
            with creating(trial, like=path):
                pass
        finally:
            trial.unlink(missing_ok=True)


@contextlib.contextmanager
def creating(path: Path, like: Path) -> Iterator[BinaryIO]:
    """A new file that is on the disk when the block ends. It gets the owner and permissions of `like`, if any."""
    status = like.stat() if like.exists() else None
    if status and not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is a folder" if like.is_dir() else "it is not a regular file")
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if status else 0o666)) as file:
        if status:
            with contextlib.suppress(PermissionError):  # only some users may give a file away
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            with contextlib.suppress(PermissionError):  # FAT and some shares have no permissions
                os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
        yield file
        file.flush()
        os.fsync(file.fileno())


def temporary_path(path: Path, suffix: str) -> Path:
    """An unused name beside `path`."""
    return path.with_name(f"{_temporary_prefix(path)}{uuid.uuid4().hex[:12]}.{suffix}")


def temporary_paths(path: Path, suffix: str) -> list[Path]:
    """The results of `temporary_path` that exist."""
    return list(path.parent.glob(f"{_temporary_prefix(path)}*.{suffix}"))


def _temporary_prefix(path: Path) -> str:
    return f".suture-{zlib.crc32(os.fsencode(path.name)):08x}-"  # the name itself may be as long as names can be
