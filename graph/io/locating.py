"""Finds the bytes of each tensor of a model, and refuses those that lie where they should not."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath

import onnx

from .. import dtypes
from ..errors import ModelError
from ..weights.files import DataFile, Opener
from ..weights.handles import FileWeight, ProtoWeight, Weight
from ..weights.layout import Layout
from . import wire

# The external-data key of a tensor whose bytes were taken out of a ModelProto.
TAKEN = "suture.taken"

_LFS_POINTER = b"version https://git-lfs"


class Locator:
    """Makes the handles for one model.

    Args:
        folders: Where its external data may be, in the order to look. None are known for a model in memory.
        fetch: Makes sure that a location exists in the first folder.

    Attributes:
        own: The model's own bytes, where `wire.strip_weights` left notes.
        taken: The bytes of tensors by their TAKEN note.
        data_files: The files that were opened, by location.
    """

    def __init__(self, folders: list[Path], fetch: Callable[[str], object] | None = None) -> None:
        self._folders = folders
        self._fetch = fetch
        self._opener = Opener()
        self.own: DataFile | None = None
        self.taken: dict[str, bytes] = {}
        self.data_files: dict[str, DataFile] = {}
        self._ranges: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)

    def layout(self) -> Layout | None:
        """The layout of a model that has external data. Shards that `save` wrote come out the same again."""
        if not any(location.endswith(".data.1") for location in self._ranges):
            return Layout() if self._ranges else None
        ends = [max(map(sum, ranges)) for ranges in self._ranges.values() if len(ranges) > 1]
        return Layout(shard_size=max([1, *ends]))

    def open(self, path: Path) -> DataFile:
        file = self._opener.open(path)
        if file.scratch[: len(_LFS_POINTER)].tobytes() == _LFS_POINTER:
            raise ModelError(f"{path.name} is a Git LFS pointer; fetch the file with `git lfs pull`")
        file.release(0, 0)
        return file

    def weight_of(self, proto: onnx.TensorProto) -> Weight:
        if not proto.external_data and proto.data_location != onnx.TensorProto.EXTERNAL:
            return _embedded(proto)
        entries = {entry.key: entry.value for entry in proto.external_data}
        dtype, shape = dtypes.from_onnx(proto.data_type), tuple(proto.dims)
        needed = dtypes.stored_bytes(dtype, shape)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            file = self.data_file(entries.get("location", ""), proto.name)
            offset, length = _number(proto, entries, "offset", 0), _number(proto, entries, "length", 0) or needed
            self._ranges[entries["location"]].add((offset, length))
        elif self.own and wire.OWN_OFFSET in entries:
            file = self.own
            offset, length = _number(proto, entries, wire.OWN_OFFSET, 0), _number(proto, entries, wire.OWN_LENGTH, 0)
        elif entries.get(TAKEN) in self.taken:
            file = DataFile(self.taken[entries[TAKEN]])
            offset, length = 0, len(file.data)
        else:
            return _embedded(proto)
        if dtype.kind == "O":
            raise ModelError(f"tensor {proto.name!r} holds strings, which cannot be stored as raw bytes")
        weight = FileWeight(dtype, shape, file, offset)
        _check_length(proto, weight, needed, length, "bytes")
        if offset + length > len(file.data):
            raise ModelError(
                f"tensor {proto.name!r} lies at bytes {offset} to {offset + length} of {file.path}, "
                f"which has {len(file.data)}"
            )
        return weight

    def data_file(self, location: str, tensor: str) -> DataFile:
        if location not in self.data_files:
            where = f"tensor {tensor!r} is stored in {location!r}"
            try:
                self.data_files[location] = self.open(self._find(location, where))
            except OSError as error:
                raise ModelError(f"{where}, which cannot be read: {error.strerror or error}") from None
        return self.data_files[location]

    def _find(self, location: str, where: str) -> Path:
        if not isinstance(location, str) or not location or "\0" in location:
            raise ModelError(f"{where}, which is not a file name")
        spelled = PureWindowsPath(location)  # it knows both kinds of separator
        if spelled.root or ".." in spelled.parts:
            raise ModelError(f"{where}, outside the model's folder")
        if not self._folders:
            raise ModelError(f"{where}, as external data; pass base_dir= to say which folder holds that file")
        if self._fetch:
            self._fetch(location)
        path = next((folder / location for folder in self._folders if os.path.lexists(folder / location)), None)
        if path is None:
            raise ModelError(f"{where}, which is missing from {self._folders[0].absolute()}")
        target = Path(os.path.realpath(path))
        if not any(target.is_relative_to(root) for folder in self._folders for root in _roots(folder)):
            raise ModelError(f"{where}, a link to {target}, outside the model's folder")
        return path


def _roots(folder: Path) -> list[Path]:
    """The folder itself and, for one in a Hugging Face cache, the blobs that its links lead to."""
    folder = folder.resolve()
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    caches = [repository.parent for repository in repositories if "--" in repository.name]
    return [folder, *(parent / "blobs" for parent in repositories + caches)]


def _number(proto: onnx.TensorProto, entries: Mapping[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ModelError(f"tensor {proto.name!r} has the external {key} {text!r}; expected a number of bytes")
    return int(text)


def _embedded(proto: onnx.TensorProto) -> Weight:
    weight = ProtoWeight(proto)
    if proto.HasField("segment"):
        return weight
    if proto.HasField("raw_data") and weight.dtype != object:
        _check_length(proto, weight, weight.nbytes, len(proto.raw_data), "bytes")
    elif not dtypes.is_packed(weight.dtype):
        values = getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type))
        _check_length(proto, weight, weight.size * (2 if weight.dtype.kind == "c" else 1), len(values), "values")
    return weight


def _check_length(proto: onnx.TensorProto, weight: Weight, expected: int, found: int, unit: str) -> None:
    if found != expected:
        raise ModelError(
            f"tensor {proto.name!r} is {weight.dtype}{list(weight.shape)}: expected {expected} {unit}, found {found}"
        )
