"""Weight handles: a dtype, a shape and where the bytes are. Handles are immutable, so graphs share them freely."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from . import dtypes
from .errors import ModelError
from .files import DataFile

CHUNK_BYTES = 1 << 24


class Weight(LazyValues):
    def __init__(self, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.nbytes = dtypes.stored_bytes(dtype, shape)

    def load(self) -> np.ndarray:
        """The values, which must not be written to. Nothing is cached."""
        raise NotImplementedError

    def chunks(self) -> Iterator[bytes]:
        """The bytes as ONNX stores them, in pieces of CHUNK_BYTES."""
        values = self.load()
        if dtypes.is_packed(self.dtype):
            values = np.frombuffer(numpy_helper.from_array(values).raw_data, np.uint8)
        stored = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        for start in range(0, len(stored), CHUNK_BYTES):
            yield stored[start : start + CHUNK_BYTES].tobytes()


class ArrayWeight(Weight):
    """Values in memory. The array must not change afterwards."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.dtype, array.shape)
        self._array = array

    def load(self) -> np.ndarray:
        return self._array


class ProtoWeight(Weight):
    """Values inside a parsed TensorProto: small tensors, strings, and those stored as typed lists."""

    def __init__(self, proto: onnx.TensorProto) -> None:
        super().__init__(dtypes.from_onnx(proto.data_type), tuple(proto.dims))
        self.proto = proto

    def load(self) -> np.ndarray:
        try:
            return numpy_helper.to_array(self.proto)
        except ValueError as error:
            raise ModelError(f"tensor {self.proto.name!r} does not hold {list(self.shape)} values: {error}") from None


class SparseWeight(Weight):
    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        super().__init__(dtypes.from_onnx(proto.values.data_type), tuple(proto.dims))
        self.proto = proto

    def load(self) -> np.ndarray:
        values, indices = ProtoWeight(self.proto.values).load(), ProtoWeight(self.proto.indices).load()
        dense = np.zeros(self.shape, self.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense


class FileWeight(Weight):
    """A range of a file: external data, or the raw bytes inside the model's own file."""

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], file: DataFile, offset: int) -> None:
        super().__init__(dtype, shape)
        self.file = file
        self.offset = offset

    def load(self) -> np.ndarray:
        stored = self.file.view(self.offset, self.nbytes)
        if dtypes.is_packed(self.dtype):
            proto = onnx.TensorProto(data_type=dtypes.to_onnx(self.dtype), dims=self.shape, raw_data=bytes(stored))
            return numpy_helper.to_array(proto)
        return np.frombuffer(stored, self.dtype).reshape(self.shape)

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.nbytes, CHUNK_BYTES):
            yield self.file.read(self.offset + start, min(CHUNK_BYTES, self.nbytes - start))
