"""Writes a model to disk."""

import os
from pathlib import Path
from typing import BinaryIO

import onnx

from .files import replacing
from .ir import Model
from .layout import Layout, aligned
from .weights import Weight
from .writer import Writer, describe

_PROTOBUF_LIMIT = 2**31 - 2**26


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Saves `model`, with its weights in `<file name>.data` if it needs external data or came with it."""
    path = Path(path)
    layout = model.layout
    if layout is None and sum(tensor.weight.nbytes for tensor in model.initializers.values()) > _PROTOBUF_LIMIT:
        layout = Layout()
    if layout is None:
        proto = model.to_proto()
    else:
        data_path = path.with_name(f"{path.name}.data")
        with replacing(data_path) as data:
            proto = ExternalWriter(layout, data, data_path.name).model(model)
    with replacing(path) as file:
        file.write(proto.SerializeToString(deterministic=True))


class ExternalWriter(Writer):
    """Streams large weights to a data file, each handle once however many models are written."""

    def __init__(self, layout: Layout, file: BinaryIO, location: str) -> None:
        self._layout = layout
        self._file = file
        self._location = location
        self._offsets: dict[Weight, int] = {}

    def store(self, weight: Weight, proto: onnx.TensorProto) -> None:
        if not self._layout.is_external(weight):
            return super().store(weight, proto)
        if weight not in self._offsets:
            self._offsets[weight] = self._file.seek(aligned(self._file.tell(), weight))
            self._file.writelines(weight.chunks())
        describe(weight, proto)
        proto.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", self._location), ("offset", self._offsets[weight]), ("length", weight.nbytes)):
            proto.external_data.add(key=key, value=str(value))
