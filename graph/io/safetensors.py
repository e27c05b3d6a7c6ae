"""The tensors of a safetensors file as handles. The library's own reader tells no offsets, and copies what it reads."""

import json
from pathlib import Path

import onnx

from .. import dtypes
from ..errors import ModelError
from ..weights.files import DataFile
from ..weights.handles import FileWeight, Weight
from .locating import Locator

_TYPES = {
    "BOOL": onnx.TensorProto.BOOL,
    "BF16": onnx.TensorProto.BFLOAT16,
    "C64": onnx.TensorProto.COMPLEX64,
    "F16": onnx.TensorProto.FLOAT16,
    "F32": onnx.TensorProto.FLOAT,
    "F64": onnx.TensorProto.DOUBLE,
    "F8_E4M3": onnx.TensorProto.FLOAT8E4M3FN,
    "F8_E4M3FNUZ": onnx.TensorProto.FLOAT8E4M3FNUZ,
    "F8_E5M2": onnx.TensorProto.FLOAT8E5M2,
    "F8_E5M2FNUZ": onnx.TensorProto.FLOAT8E5M2FNUZ,
    "F8_E8M0": onnx.TensorProto.FLOAT8E8M0,
    **{f"I{bits}": getattr(onnx.TensorProto, f"INT{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(onnx.TensorProto, f"UINT{bits}") for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


def read_safetensors(path: Path) -> dict[str, Weight]:
    """The tensors by name, of one file or of the shards that a `.safetensors.index.json` lists."""
    locator = Locator([path.parent])
    try:
        if path.suffix != ".json":
            return _tensors(locator.open(path))
        shards = {shard: name for name, shard in json.loads(path.read_bytes())["weight_map"].items()}
        files = [locator.data_file(shard, name) for shard, name in shards.items()]
        return {name: weight for file in files for name, weight in _tensors(file).items()}
    except OSError as error:
        raise ModelError(f"cannot load {path}: {error.strerror or error}") from None
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"cannot load {path}: it is truncated or not a safetensors file ({error})") from None


def _tensors(file: DataFile) -> dict[str, Weight]:
    start = _LENGTH_BYTES + int.from_bytes(file.scratch[:_LENGTH_BYTES].tobytes(), "little")
    if start > len(file.data):
        raise ValueError(f"its header needs {start} bytes, and it has {len(file.data)}")
    header = json.loads(file.scratch[_LENGTH_BYTES:start].tobytes())
    header.pop("__metadata__", None)
    tensors: dict[str, Weight] = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise ModelError(f"tensor {name!r} has the type {entry['dtype']}, which cannot be read")
        first, last = entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (first, last, *entry["shape"])):
            raise ValueError(f"tensor {name!r} is described as {entry}")
        weight = FileWeight(dtypes.from_onnx(_TYPES[entry["dtype"]]), tuple(entry["shape"]), file, start + first)
        if last - first != weight.nbytes or start + last > len(file.data):
            raise ValueError(f"tensor {name!r} needs {weight.nbytes} bytes at {start + first}")
        tensors[name] = weight
    return tensors
