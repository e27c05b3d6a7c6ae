"""Finds weights inside a serialized model, so that protobuf never has to parse or copy them."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

# The external-data key under which a stripped tensor records "offset,length" in the model's own file.
IN_MODEL_FILE = "suture.range"

_MIN_BYTES = 4096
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


def strip_weights(data: memoryview) -> bytes:
    """The serialized model with each large `raw_data` replaced by a note of where it lies in `data`."""
    return _strip(data, 0, len(data), "model", 0)


def _strip(data: memoryview, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise DecodeError("messages are nested too deeply")
    pieces: list[bytes | memoryview] = []
    copied = start
    for number, field_start, body_start, body_end in _large_fields(data, start, end):
        if message == "tensor" and number == _RAW_DATA:
            note = onnx.StringStringEntryProto(key=IN_MODEL_FILE, value=f"{body_start},{body_end - body_start}")
            field = onnx.TensorProto(external_data=[note]).SerializeToString()
        elif number in _ROUTES[message]:
            body = _strip(data, body_start, body_end, _ROUTES[message][number], depth + 1)
            field = _varint(number << 3 | _DELIMITED) + _varint(len(body)) + body
        else:
            continue
        pieces += [data[copied:field_start], field]
        copied = body_end
    return b"".join([*pieces, data[copied:end]])


def _large_fields(data: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """The number, start, body start and end of each length-delimited field of at least _MIN_BYTES."""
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
        if length >= _MIN_BYTES:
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
