"""Keeps a file to one run at a time."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ...graph.errors import StorageError
from ...graph.weights.files import writing

_owners: dict[Path, int] = {}


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Raises if another thread or process is in this block for `path`. A claim ends with its process."""
    lock = path.parent.resolve() / f".{path.name}.lock"
    if _owners.get(lock) == threading.get_ident():
        yield
        return
    with writing(path):
        descriptor = _acquire(lock, path)
    _owners[lock] = threading.get_ident()
    try:
        yield
    finally:
        del _owners[lock]
        with contextlib.suppress(OSError):
            lock.unlink()
        os.close(descriptor)


def _acquire(lock: Path, path: Path) -> int:
    while True:
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StorageError(f"another run is writing {path}; wait for it to end, or name another") from None
        except OSError:  # some shared file systems have no locks
            return descriptor
        if os.fstat(descriptor).st_nlink:  # or else its last owner has removed it meanwhile
            return descriptor
        os.close(descriptor)
