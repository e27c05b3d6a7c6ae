"""A model as plain parts for pickle: one message, and the bytes of its weights beside it, which may pass 2 GB."""

import onnx

from ..gc_pause import collector_paused
from ..ir import Model
from ..weights.handles import Weight
from ..weights.layout import Layout
from . import wire
from .locating import TAKEN, Locator
from .reader import Reader
from .writer import Writer, describe


class _TakingWriter(Writer):
    def __init__(self) -> None:
        self.taken: dict[Weight, str] = {}

    def store(self, weight: Weight, proto: onnx.TensorProto) -> None:
        if weight.dtype == object or weight.nbytes < wire.MIN_BYTES:
            return super().store(weight, proto)
        describe(weight, proto)
        proto.external_data.add(key=TAKEN, value=self.taken.setdefault(weight, str(len(self.taken))))


def to_parts(model: Model) -> tuple[bytes, dict[str, bytes], Layout | None]:
    writer = _TakingWriter()
    message = writer.model(model).SerializeToString()
    return message, {note: weight.tobytes() for weight, note in writer.taken.items()}, model.layout


@collector_paused()
def from_parts(message: bytes, taken: dict[str, bytes], layout: Layout | None) -> Model:
    locator = Locator([])
    locator.taken = taken
    model = Reader(locator.weight_of).model(onnx.ModelProto.FromString(message))
    model.layout = layout
    return model
