"""The arrays of a .npz or .safetensors file, read a few rows at a time."""

import copy
import math
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from ...graph import Model
from ...graph.errors import InputError, ModelError
from ...graph.io.safetensors import read_safetensors
from ...graph.weights.files import version, writing
from ...graph.weights.handles import FileWeight
from ..training.dataset import CHUNK_BYTES, Dataset, Rows, StoredArray, pieces
from .spool import scratch_file, scratch_folder

_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the two fields that follow it


class _Source:
    """An open file, which is not to change. Without a path, a temporary one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.file: IO[bytes] = open(path, "rb") if path else scratch_file(self)  # noqa: SIM115
        self._version = version(os.fstat(self.file.fileno()))
        if path:
            weakref.finalize(self, self.file.close)

    def fill(self, buffer: np.ndarray, offset: int) -> None:
        while len(buffer) and (count := os.preadv(self.file.fileno(), [buffer.data], offset)):
            buffer, offset = buffer[count:], offset + count

    def check(self) -> None:
        if self.path and version(os.fstat(self.file.fileno())) != self._version:
            raise InputError(f"{self.path} was overwritten while it was being read")


class _FileArray(StoredArray):
    def __init__(self, source: _Source, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self._source, self._offset, self._stored = source, offset, dtype
        self.dtype, self.shape = dtype, shape

    def __getitem__(self, rows: Rows) -> np.ndarray:
        chosen = range(self.shape[0])[rows] if isinstance(rows, slice) else rows
        width = math.prod(self.shape[1:]) * self._stored.itemsize
        found = np.empty((len(chosen), width), np.uint8)
        if isinstance(chosen, range) and chosen.step == 1:
            self._source.fill(found.reshape(-1), self._offset + chosen.start * width)
        else:
            for buffer, row in zip(found, chosen):
                self._source.fill(buffer, self._offset + range(self.shape[0])[row] * width)
        self._source.check()
        return found.view(self._stored).reshape(len(chosen), *self.shape[1:]).astype(self.dtype, copy=False)

    def whole(self) -> np.ndarray:
        return _FileArray(self._source, self._offset, self._stored, (1, *self.shape))[:].reshape(self.shape)

    def astype(self, dtype: np.dtype) -> "_FileArray":
        converted = copy.copy(self)
        converted.dtype = dtype
        return converted


Array = _FileArray | np.ndarray


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """All of the file, in memory."""
    return {name: x.whole() if isinstance(x, _FileArray) else x for name, x in _open(path).items()}


def read_dataset(path: Path, model: Model, labels: str | None, needs_labels: bool = True) -> Dataset:
    """The arrays that the model takes, with floats and integers in its width, and the array named `labels`."""
    arrays = _open(path)
    if labels is not None and labels not in arrays and needs_labels:
        raise InputError(f"{path} has no array {labels!r}, only {list(arrays)}; name the labels with --labels")
    declared = {tensor.name: tensor.dtype for tensor in model.graph.inputs}
    inputs = {name: _in_width(array, declared[name]) for name, array in arrays.items() if name in declared}
    if not inputs:
        raise InputError(f"{path} has the arrays {list(arrays)}, and the model the inputs {list(declared)}")
    return Dataset(inputs, None if labels is None else arrays.get(labels), str(path))


def _in_width(array: Array, dtype: np.dtype | None) -> Array:
    if dtype is None or array.dtype == dtype or array.dtype.kind not in "biuf" or not array.shape:
        return array
    rounds = array.dtype.kind == dtype.kind == "f"
    return array.astype(dtype) if rounds or all(np.array_equal(x.astype(dtype), x) for x in pieces(array)) else array


def _open(path: Path) -> Mapping[str, Array]:
    try:
        return _open_safetensors(path) if path.suffix.lower() == ".safetensors" else _open_npz(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, NotImplementedError, ModelError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as named arrays (.npz or .safetensors): {error}") from None


def _open_safetensors(path: Path) -> Mapping[str, Array]:
    source, weights = _Source(path), read_safetensors(path).items()
    return {n: _FileArray(source, w.offset, w.dtype, w.shape) for n, w in weights if isinstance(w, FileWeight)}


def _open_npz(path: Path) -> Mapping[str, Array]:
    source = _Source(path)
    with zipfile.ZipFile(source.file) as archive:
        members = (each for each in archive.infolist() if each.filename.endswith(".npy"))
        return {each.filename.removesuffix(".npy"): _open_member(source, archive, each) for each in members}


def _open_member(source: _Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        is_old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, is_by_columns, dtype = header(file)
        start, size = file.tell(), math.prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds Python objects, which only a pickle can store")
        if (held := member.file_size - start) < size:
            raise ValueError(f"{member.filename} is cut short: {dtype}{list(shape)} needs {size:,} bytes, not {held:,}")
        if is_by_columns:  # its rows are nowhere in one piece
            return np.frombuffer(file.read(size), dtype).reshape(shape, order="F")
        unpacked = None if member.compress_type == zipfile.ZIP_STORED else _Source(None)
        while chunk := file.read(CHUNK_BYTES):  # at the end, zipfile tests the checksum
            if unpacked:
                with writing(scratch_folder()):
                    unpacked.file.write(chunk)
                    unpacked.file.flush()
    if unpacked:
        return _FileArray(unpacked, 0, dtype, shape)
    fields = _ZIP_HEADER.unpack(os.pread(source.file.fileno(), _ZIP_HEADER.size, member.header_offset))
    return _FileArray(source, member.header_offset + _ZIP_HEADER.size + sum(fields) + start, dtype, shape)
