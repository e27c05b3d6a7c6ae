"""Small conversions between ONNX messages and Python values, shared by the reader and the writer."""

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from .. import dtypes
from ..ir import Shape


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def tensor_type(proto: onnx.TypeProto) -> tuple[np.dtype | None, Shape | None]:
    """The dtype and shape that `proto` states. Both are None for a sequence, map or optional."""
    tensor = proto.tensor_type
    dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return dtype, None
    return dtype, tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )


def type_proto(dtype: np.dtype | None, shape: Shape | None) -> onnx.TypeProto:
    return onnx.TypeProto() if dtype is None else onnx.helper.make_tensor_type_proto(dtypes.to_onnx(dtype), shape)


def plain_value(attribute: AttributeProto) -> Any:
    """The value of an attribute that holds no tensor or graph."""
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="surrogateescape")
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="surrogateescape") for item in value]
    return value
