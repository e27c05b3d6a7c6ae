"""Opens a model from wherever the user has it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import onnx
from google.protobuf.message import DecodeError

from ..checks import check
from ..errors import ModelError
from ..gc_pause import collector_paused
from ..ir import Model
from ..weights.files import DataFile, version
from . import hub, wire
from .locating import TAKEN, Locator
from .messages import copy_fields_but
from .reader import Reader

ModelSource = Model | onnx.ModelProto | bytes | str | os.PathLike[str]
Result = TypeVar("Result")
Read = Callable[[onnx.ModelProto, Locator], Result]

_MAX_ATTEMPTS = 20


def load(source: ModelSource, *, base_dir: str | os.PathLike[str] | None = None) -> Model:
    """Loads an ONNX model without reading its weights.

    Args:
        source: A path, `hf://org/repo/file.onnx`, serialized bytes or an `onnx.ModelProto`. A `Model` is returned
            as it is.
        base_dir: The folder of the external data, for a model that is not given as a path.

    Example:
        model = suture.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")

    Large files are mapped. Replacing or deleting them is safe; writing to them in place makes the model raise.
    """
    return source if isinstance(source, Model) else open_model(source, read_model, base_dir)


@collector_paused()
def open_model(source: ModelSource, read: Read[Result], base_dir: str | os.PathLike[str] | None = None) -> Result:
    """Parses `source` without its large weights, and returns what `read` makes of it."""
    origin = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"
    folders = [] if base_dir is None else [Path(base_dir)]
    try:
        if isinstance(source, onnx.ModelProto):
            locator = Locator(folders)
            return read(_without_weights(source, locator.taken), locator)
        if isinstance(source, (bytes, bytearray, memoryview)):
            return _parse(DataFile(bytes(source)), Locator(folders), read)
        if not isinstance(source, (str, os.PathLike)) or "\0" in origin:
            raise ModelError(f"expected a path, bytes or an onnx.ModelProto, found {source!r:.80}")
        if origin.startswith(hub.SCHEME):
            file = hub.HubFile(origin)
            return _load_file(file.path, folders, read, None if folders else file.fetch_beside)
        return _load_file(Path(origin), folders, read)
    except (DecodeError, RecursionError) as error:
        if isinstance(error, RecursionError) or "MaxDepth" in str(error):
            raise ModelError(f"cannot load {origin}: its subgraphs are nested too deeply; the limit is 30") from None
        raise ModelError(f"cannot load {origin}: it is truncated or not an ONNX file ({error})") from None
    except OSError as error:
        raise ModelError(f"cannot load {origin}: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"cannot load {origin}: {error}") from error.__cause__


def _load_file(
    path: Path, folders: list[Path], read: Read[Result], fetch: Callable[[str], object] | None = None
) -> Result:
    """Starts over if a save replaces the file meanwhile, since the data might then belong to the new graph."""
    for _ in range(_MAX_ATTEMPTS):
        before = version(path.stat())
        locator = Locator(folders or [path.parent, path.resolve().parent], fetch)
        try:
            model = _parse(locator.open(path), locator, read)
        except ModelError:
            if version(path.stat()) == before:
                raise
        else:
            if not locator.data_files or version(path.stat()) == before:
                return model
    raise ModelError("the file keeps changing")


def _parse(file: DataFile, locator: Locator, read: Read[Result]) -> Result:
    if not len(file.data):
        raise ModelError("it is empty")
    locator.own = file
    return read(onnx.ModelProto.FromString(wire.strip_weights(file)), locator)


def read_model(proto: onnx.ModelProto, locator: Locator) -> Model:
    model = Reader(locator.weight_of).model(proto)
    model.layout = locator.layout()
    check(model)
    return model


def _without_weights(source: onnx.ModelProto, taken: dict[str, bytes]) -> onnx.ModelProto:
    """A copy whose large initializers are in `taken`. Inside a message they could only be freed all together."""
    proto = copy_fields_but(source, onnx.ModelProto(), "graph")
    if source.HasField("graph"):
        copy_fields_but(source.graph, proto.graph, "initializer").SetInParent()
    for position, tensor in enumerate(source.graph.initializer):
        raw_data = tensor.raw_data
        if len(raw_data) >= wire.MIN_BYTES and tensor.data_location != onnx.TensorProto.EXTERNAL:
            taken[str(position)] = raw_data
            stripped = copy_fields_but(tensor, proto.graph.initializer.add(), "raw_data", "external_data")
            stripped.external_data.add(key=TAKEN, value=str(position))
        else:
            proto.graph.initializer.append(tensor)
    return proto
