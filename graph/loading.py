"""Opens a model from wherever the user has it."""

import copy
import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from . import dtypes, wire
from .checks import check
from .errors import ModelError
from .files import DataFile
from .ir import Model
from .layout import Layout
from .reader import Reader
from .weights import FileWeight, ProtoWeight, Weight

ModelSource = Model | onnx.ModelProto | bytes | str | os.PathLike[str]

_HUB_SCHEME = "hf://"
_LFS_POINTER = b"version https://git-lfs"


def load(source: ModelSource, *, base_dir: str | os.PathLike[str] | None = None) -> Model:
    """Loads an ONNX model without reading its weights.

    Args:
        source: A path, `hf://org/repo/file.onnx`, serialized bytes or an `onnx.ModelProto`. A `Model` is returned
            as it is.
        base_dir: The folder of the external data, for a model that is not given as a path.

    Example:
        model = suture.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    """
    if isinstance(source, Model):
        return source
    origin = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"
    try:
        folder = None if base_dir is None else Path(base_dir)
        if isinstance(source, onnx.ModelProto):
            return _read(copy.copy(source), _WeightLocator(folder))
        if isinstance(source, (bytes, bytearray, memoryview)):
            return _read(onnx.ModelProto.FromString(bytes(source)), _WeightLocator(folder))
        if not isinstance(source, (str, os.PathLike)):
            raise ModelError(f"expected a path, bytes or an onnx.ModelProto, found {type(source).__name__}")
        return _load_file(_download(origin) if origin.startswith(_HUB_SCHEME) else Path(origin), folder)
    except DecodeError as error:
        raise ModelError(f"cannot load {origin}: it is truncated or not an ONNX file ({error})") from None
    except OSError as error:
        raise ModelError(f"cannot load {origin}: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"cannot load {origin}: {error}") from None


def _load_file(path: Path, folder: Path | None) -> Model:
    file = DataFile(path)
    if not file.size:
        raise ModelError("the file is empty")
    if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
        raise ModelError("the file is a Git LFS pointer; fetch the model with `git lfs pull`")
    proto = onnx.ModelProto.FromString(wire.strip_weights(file.view(0, file.size)))
    return _read(proto, _WeightLocator(folder or path.parent, file))


def _read(proto: onnx.ModelProto, locator: "_WeightLocator") -> Model:
    model = Reader(locator.weight_of).model(proto)
    if locator.data_files:
        model.layout = Layout()
    check(model)
    return model


def _download(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    parts = address.removeprefix(_HUB_SCHEME).split("/", 2)
    if len(parts) < 3:
        raise ModelError("expected hf://org/repo/file.onnx")
    return Path(hf_hub_download("/".join(parts[:2]), parts[2]))


class _WeightLocator:
    def __init__(self, folder: Path | None, model_file: DataFile | None = None) -> None:
        self._folder = folder
        self._model_file = model_file
        self.data_files: dict[str, DataFile] = {}

    def weight_of(self, proto: onnx.TensorProto) -> Weight:
        entries = {entry.key: entry.value for entry in proto.external_data}
        dtype, shape = dtypes.from_onnx(proto.data_type), tuple(proto.dims)
        needed = dtypes.stored_bytes(dtype, shape)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            file = self._data_file(entries.get("location", ""), proto.name)
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", needed))
        elif self._model_file and wire.IN_MODEL_FILE in entries:
            file = self._model_file
            offset, length = map(int, entries[wire.IN_MODEL_FILE].split(","))
        else:
            return ProtoWeight(proto)
        if length != needed:
            raise ModelError(f"tensor {proto.name!r} is {dtype}{list(shape)}: expected {needed} bytes, found {length}")
        if not 0 <= offset <= file.size - length:
            raise ModelError(
                f"tensor {proto.name!r} lies at bytes {offset} to {offset + length} of {file.path}, "
                f"which has {file.size}"
            )
        return FileWeight(dtype, shape, file, offset)

    def _data_file(self, location: str, tensor: str) -> DataFile:
        if self._folder is None:
            raise ModelError(f"tensor {tensor!r} is stored in {location!r}; pass base_dir= to say where that is")
        if location not in self.data_files:
            path = self._folder / location
            if not path.resolve().is_relative_to(self._folder.resolve()):
                raise ModelError(f"tensor {tensor!r} is stored in {location!r}, outside the model's folder")
            if not path.is_file():
                raise ModelError(f"tensor {tensor!r} is stored in {path}, which is missing")
            self.data_files[location] = DataFile(path)
        return self.data_files[location]
