"""Replaces models and their data files so that, at every moment, each path holds a model that any tool loads.

A graph and its data cannot be renamed in one step. So when a data file is to be replaced, the new graph is first put in
place against an interim copy of the new data. Then nothing reads the old data, and the final names can be taken. The
interim file must be a true copy: onnx refuses to load data that is a symlink or has a second hard link.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError, StorageError
from ..weights.files import Opener, creating, temporary_path, temporary_paths, writing
from ..weights.handles import Weight
from . import wire

# A model's file, given the names of the data files.
Pieces = Callable[[Sequence[str]], Iterable[wire.Piece]]

_PARTIAL, _INTERIM = "partial", "data"


def replace_models(models: Mapping[Path, Pieces], shards: Mapping[Path, Sequence[wire.Piece]], data_path: Path) -> None:
    """Writes `models` and `shards`, which lie in one folder. Further shards are named `data_path` plus a number."""
    first = next(iter(models))
    with writing(first), _locked(first.parent) as folder:
        _remove(temporary_paths(first, _PARTIAL))
        # A numbered file is an old shard only if the old model says so.
        old_shards = list(_readers(_numbered(data_path), models))
        others = _other_models(models)
        _refuse_other_readers([path for path in shards if path.exists()], others)
        needs_interim = any(map(os.path.lexists, shards)) and any(map(os.path.exists, models))
        # Everything is written before anything is renamed, so a full disk changes nothing.
        with _Staging(first) as staging:
            steps = []
            if needs_interim:
                interim = {temporary_path(data_path, _INTERIM): (path, pieces) for path, pieces in shards.items()}
                steps.append({name: staging.write(*shard) for name, shard in interim.items()})
                steps.append(staging.write_models(models, interim))
            steps.append({path: staging.write(path, pieces) for path, pieces in shards.items()})
            steps.append(staging.write_models(models, shards))
            for renames in steps:
                for path, staged in renames.items():
                    os.replace(staged, path)
                if renames:
                    os.fsync(folder)
        unused = [*temporary_paths(data_path, _INTERIM), *(path for path in old_shards if path not in shards)]
        _remove(set(unused) - set(_readers(unused, others)))


def check_unshared(path: Path, data_path: Path) -> None:
    """Raises if a model other than the one at `path` reads the data file."""
    _refuse_other_readers([data_path] if data_path.exists() else [], _other_models([path]))


class _Staging(contextlib.ExitStack):
    """Writes files under temporary names, and removes those that are left at the end."""

    def __init__(self, model_path: Path) -> None:
        super().__init__()
        self._model_path = model_path

    def write(self, path: Path, pieces: Iterable[wire.Piece]) -> Path:
        staged = temporary_path(self._model_path, _PARTIAL)
        self.callback(staged.unlink, missing_ok=True)
        with writing(path), creating(staged, like=path if path.exists() else self._model_path) as file:
            for piece in pieces:
                file.writelines((chunk.data for chunk in piece.chunks()) if isinstance(piece, Weight) else [piece])
        return staged

    def write_models(self, models: Mapping[Path, Pieces], shards: Iterable[Path]) -> dict[Path, Path]:
        return {path: self.write(path, pieces([shard.name for shard in shards])) for path, pieces in models.items()}


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Makes saves to one folder take turns. The lock ends with the process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _numbered(data_path: Path) -> list[Path]:
    shards: list[Path] = []
    while os.path.exists(path := data_path.with_name(f"{data_path.name}.{len(shards) + 1}")):
        shards.append(path)
    return shards


def _other_models(models: Collection[Path]) -> list[Path]:
    """The `.onnx` files in the folder that are neither among `models` nor links to them."""
    names = {path.name for path in models}
    found = next(iter(models)).parent.glob("*.onnx")
    return [path for path in found if names.isdisjoint((path.name, os.path.basename(os.path.realpath(path))))]


def _refuse_other_readers(data_paths: Sequence[Path], others: Collection[Path]) -> None:
    for path, reader in _readers(data_paths, others).items():
        raise StorageError(
            f"cannot replace {path}: {reader.name} reads it too, and would be left with the wrong weights. "
            "Save to another name, remove that model, or save both with save_together."
        )


def _readers(data_paths: Sequence[Path], models: Collection[Path]) -> dict[Path, Path]:
    """For each of `data_paths` that one of `models` refers to, that model."""
    readers = {}
    for model in models if data_paths else ():
        with contextlib.suppress(OSError, DecodeError, ModelError):  # what does not load cannot be damaged
            graph = wire.strip_weights(Opener(copied_bytes=0).open(model))
            for path in data_paths:
                if onnx.StringStringEntryProto(key="location", value=path.name).SerializeToString() in graph:
                    readers[path] = model
    return readers


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        path.unlink(missing_ok=True)
