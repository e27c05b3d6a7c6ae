"""Writes models to disk, a piece at a time."""

import dataclasses
import os
import uuid
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from ..errors import OptionError, StorageError, abridged
from ..ir import SUTURE_DOMAIN, Model
from ..weights.files import check_writable
from ..weights.handles import ProtoWeight, Weight
from ..weights.layout import Layout, Plan, movable_weights
from . import wire
from .loading import ModelSource, load
from .transaction import Pieces, check_unshared, replace_models
from .writer import Writer, describe

# Protobuf stops at 2 GiB, and some readers a little sooner.
_MAX_FILE_BYTES = 2_000_000_000


def save(model: ModelSource, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
    """Saves a model. Whenever the save is cut short, `path` still holds a whole model, old or new.

    Args:
        model: A `Model`, or anything that `load` takes.
        external_data: Whether the weights go to `<file name>.data`. By default they do if the model needs it, came
            with external data, or went through `LayoutExternalData`.

    Example:
        suture.save(suture.load("model.onnx"), "model.onnx")  # safe, even while a session uses the file
    """
    model, path = load(model), _file_path(path)
    _warn_of_generic_nodes(model)
    data_path = path.with_name(f"{path.name}.data")
    if external_data is False or not (external_data or model.layout):
        pieces = _embedded(model)
        if pieces is not None:
            return replace_models({path: lambda _: pieces}, {}, data_path)
        if external_data is False:
            raise StorageError(f"cannot write {path}: the model is over protobuf's 2 GB, so it needs external data")
    _save_external({path: model}, data_path)


def check_can_save(model: Model, path: Path) -> None:
    """Raises now what `save` would, for a caller that has long work to do first."""
    check_writable(path)
    if model.layout or _is_too_large_to_embed(model):
        check_writable(data_path := path.with_name(f"{path.name}.data"))
        check_unshared(path, data_path)


def save_together(models: Mapping[str | os.PathLike[str], ModelSource], data_file: str = "weights.data") -> None:
    """Saves several models in one folder against one file of weights, which holds equal weights once.

    The layout is that of the first model that has one. Each model is replaced as `save` does it.

    Example:
        suture.save_together({"out/encoder.onnx": encoder, "out/decoder.onnx": decoder})
    """
    loaded = {_file_path(path): load(model) for path, model in models.items()}
    folders = {path.parent.resolve() for path in loaded}
    if len(folders) != 1:
        raise OptionError(f"the models must go to one folder; found {sorted(map(str, folders))}")
    if Path(data_file).name != data_file or data_file in ("", "..", *(path.name for path in loaded)):
        raise OptionError(f"data_file must be a file name of its own, with no folder; found {data_file!r}")
    for model in loaded.values():
        _warn_of_generic_nodes(model)
    _save_external(loaded, next(iter(loaded)).with_name(data_file))


def _warn_of_generic_nodes(model: Model) -> None:
    bodies = {function.name for function in model.functions if function.domain == SUTURE_DOMAIN}
    nodes = [node for node in model.graph.all_nodes() if node.domain == SUTURE_DOMAIN and node.op not in bodies]
    if nodes:
        names = (f"{node.name!r} ({node.attrs.get('forward_op', node.op)})" for node in nodes)
        warnings.warn(f"only Suture can run this model, because of the nodes {abridged(names)}", stacklevel=3)


def _file_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not Path(path).name or "\0" in os.fspath(path):
        raise OptionError(f"expected the path of a file to save to, found {path!r:.80}")
    return Path(path)


def _save_external(models: Mapping[Path, Model], data_path: Path) -> None:
    plan = Plan(next((model.layout for model in models.values() if model.layout), Layout()))
    for model in models.values():
        plan.add(model)

    def serializer(path: Path) -> Pieces:
        def pieces(locations: Sequence[str]) -> list[wire.Piece]:
            if (result := _StreamingWriter(plan, locations).pieces(models[path])) is None:
                raise StorageError(f"cannot write {path}: it is over protobuf's 2 GB even without its external data")
            return result

        return pieces

    names = [data_path.name + (f".{index}" if index else "") for index in range(len(plan.shards))]
    shards = {data_path.with_name(name): _padded(shard) for name, shard in zip(names, plan.shards)}
    replace_models({path: serializer(path) for path in models}, shards, data_path)


def _padded(shard: Mapping[int, Weight]) -> list[wire.Piece]:
    pieces: list[wire.Piece] = []
    zeros, end = memoryview(bytes(1 << 16)), 0
    for offset, weight in shard.items():
        pieces += [zeros[: offset - end], weight]
        end = offset + weight.nbytes
    return pieces


def _embedded(model: Model) -> list[wire.Piece] | None:
    return None if _is_too_large_to_embed(model) else _StreamingWriter(Plan(Layout()), ()).pieces(model)


def _is_too_large_to_embed(model: Model) -> bool:
    return sum(weight.nbytes for weight in movable_weights(model) if weight.dtype != object) > _MAX_FILE_BYTES


class _PlannedWriter(Writer):
    """Refers to the weights that `plan` has placed, whose shards are at `locations`."""

    def __init__(self, plan: Plan, locations: Sequence[str]) -> None:
        self._plan = plan
        self._locations = locations

    def store(self, weight: Weight, proto: onnx.TensorProto) -> None:
        if (place := self._plan.places.get(weight)) is None:
            return self.embed(weight, proto)
        describe(weight, proto)
        proto.data_location = onnx.TensorProto.EXTERNAL
        entries = {"location": self._locations[place.shard], "offset": place.offset, "length": weight.nbytes}
        for key, value in entries.items():
            proto.external_data.add(key=key, value=str(value))

    def embed(self, weight: Weight, proto: onnx.TensorProto) -> None:
        super().store(weight, proto)


class _StreamingWriter(_PlannedWriter):
    """Gives protobuf a token for each large embedded weight, and then puts the handle in the token's place."""

    def __init__(self, plan: Plan, locations: Sequence[str]) -> None:
        super().__init__(plan, locations)
        self._by_token: dict[bytes, Weight] = {}

    def pieces(self, model: Model) -> list[wire.Piece] | None:
        """The model's file, or None if it is too large."""
        try:
            pieces = wire.insert_weights(self.model(model).SerializeToString(deterministic=True), self._by_token)
        except EncodeError:
            return None
        return pieces if sum(piece.nbytes for piece in pieces) <= _MAX_FILE_BYTES else None

    def embed(self, weight: Weight, proto: onnx.TensorProto) -> None:
        if isinstance(weight, ProtoWeight) or not Layout(wire.MIN_BYTES).is_external(weight):
            return super().embed(weight, proto)
        describe(weight, proto)
        proto.raw_data = token = uuid.uuid4().bytes.ljust(wire.MIN_BYTES)
        self._by_token[token] = weight


class ExternalWriter(_PlannedWriter):
    """Streams large weights to one open file, each once however many models are written."""

    def __init__(self, layout: Layout, file: BinaryIO, location: str) -> None:
        super().__init__(Plan(dataclasses.replace(layout, shard_size=None)), [location])
        self._file = file

    def model(self, model: Model) -> onnx.ModelProto:
        for weight in self._plan.add(model):
            self._file.seek(self._plan.places[weight].offset)
            self._file.writelines(chunk.data for chunk in weight.chunks())
        return super().model(model)
