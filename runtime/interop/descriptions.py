"""A model's inputs and outputs, in onnxruntime's terms."""

from dataclasses import dataclass

import onnx

from ...graph import Tensor, dtypes


@dataclass(frozen=True)
class ValueDescription:
    """An input or output, as onnxruntime's NodeArg describes one."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, tensor: Tensor) -> "ValueDescription":
        if tensor.dtype is not None:
            kind = f"tensor({_element(dtypes.to_onnx(tensor.dtype))})"
        else:
            kind = _type_text(tensor.proto.type if tensor.proto else onnx.TypeProto())
        return cls(tensor.name, kind, list(tensor.shape or ()))


def _type_text(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(proto.map_type.key_type)},{_type_text(proto.map_type.value_type)})"
    return f"tensor({_element(proto.tensor_type.elem_type)})"


def _element(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower()
