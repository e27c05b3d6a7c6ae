"""Takes weights out of a serialized model and puts them back, so that protobuf never has to parse or copy them."""

from collections.abc import Callable, Iterator, Mapping

import onnx
from google.protobuf.message import DecodeError

from ..weights.files import DataFile
from ..weights.handles import Weight

# The external-data keys under which a stripped tensor records where it lies in the model's own file.
OWN_OFFSET, OWN_LENGTH = "suture.offset", "suture.length"

# Smaller fields are left to protobuf, and not searched.
MIN_BYTES = 4096

Piece = memoryview | Weight

_MAX_DEPTH = 100  # protobuf's own limit
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = 9
# For each message, the fields that lead toward a tensor.
_ROUTES = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def strip_weights(file: DataFile) -> bytes:
    """The serialized model with each large `raw_data` replaced by a note of where it lies in `file`."""

    def note(start: int, end: int) -> list[Piece]:
        file.release(start, start)
        tensor = onnx.TensorProto()
        tensor.external_data.add(key=OWN_OFFSET, value=str(start))
        tensor.external_data.add(key=OWN_LENGTH, value=str(end - start))
        return [memoryview(tensor.SerializeToString())]

    data = file.scratch.data
    stripped = b"".join(_replace_raw_data(data, 0, len(data), note))
    file.release(0, len(data))
    return stripped


def insert_weights(serialized: bytes, weights: Mapping[bytes, Weight]) -> list[Piece]:
    """The serialized model in pieces, with a weight for each `raw_data` that is a key of `weights`."""
    data = memoryview(serialized)

    def insert(start: int, end: int) -> list[Piece]:
        return _field(_RAW_DATA, [weights.get(serialized[start:end]) or data[start:end]])

    return _replace_raw_data(data, 0, len(data), insert)


def _replace_raw_data(
    data: memoryview,
    start: int,
    end: int,
    replace: Callable[[int, int], list[Piece]],
    message: str = "model",
    depth: int = 0,
) -> list[Piece]:
    if depth > _MAX_DEPTH:
        raise DecodeError("messages are nested too deeply")
    pieces: list[Piece] = []
    copied = start
    for number, field_start, body_start, body_end in _large_fields(data, start, end):
        if message == "tensor" and number == _RAW_DATA:
            field = replace(body_start, body_end)
        elif inner := _ROUTES[message].get(number):
            field = _field(number, _replace_raw_data(data, body_start, body_end, replace, inner, depth + 1))
        else:
            continue
        pieces += [data[copied:field_start], *field]
        copied = body_end
    return [*pieces, data[copied:end]]


def delimited(number: int, body: bytes) -> bytes:
    """A serialized string or bytes field."""
    return b"".join(_field(number, [memoryview(body)]))


def _field(number: int, body: list[Piece]) -> list[Piece]:
    return [memoryview(_varint(number << 3 | _DELIMITED) + _varint(sum(piece.nbytes for piece in body))), *body]


def _large_fields(data: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, start, body start and end of each length-delimited field of at least MIN_BYTES."""
    while position < end:
        start = position
        tag, position = _read_varint(data, position, end)
        kind, length = tag & 7, 0
        if kind == _VARINT:
            _, position = _read_varint(data, position, end)
        elif kind == _DELIMITED:
            length, position = _read_varint(data, position, end)
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        else:
            raise DecodeError(f"byte {start} does not start a field")
        if position + length > end:
            raise DecodeError(f"the field at byte {start} needs {length} bytes, and {end - position} are left")
        if length >= MIN_BYTES:
            yield tag >> 3, start, position, position + length
        position += length


def _read_varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(start + 10, end)):
        byte = data[position]
        value |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return value, position + 1
    raise DecodeError(f"the number at byte {start} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
