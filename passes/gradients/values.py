"""What the sweep needs to know of a value's type."""

import numpy as np

from ...graph import Builder, Tensor, Variable, dtypes

_MAKES_SEQUENCES = {
    "SplitToSequence",
    *(f"Sequence{verb}" for verb in ("Construct", "Empty", "Erase", "Insert", "Map")),
}


def is_sequence(tensor: Tensor) -> bool:
    if tensor.dims is not None:
        return False
    if isinstance(tensor, Variable) and tensor.proto is not None and tensor.proto.type.HasField("sequence_type"):
        return True
    node = tensor.producer
    if node is None:
        return False
    position = node.outputs.index(tensor)
    if node.kind == "If":
        return is_sequence(node.graphs[0].outputs[position])
    if node.kind == "Loop":
        return position + 2 < len(node.inputs) and is_sequence(node.inputs[position + 2])
    if node.kind in ("Identity", "Optional", "OptionalGetElement"):
        return any(map(is_sequence, node.inputs))
    return node.kind in _MAKES_SEQUENCES


def is_small_float(dtype: np.dtype | None) -> bool:
    """Whether it is a float of 8 bits or fewer, to which a Cast quantizes."""
    return dtype is not None and dtype.name.startswith("float") and not dtypes.is_float(dtype)


def add(b: Builder, first: Tensor, second: Tensor, like: Tensor) -> Tensor:
    """The sum of two cotangents of `like`."""
    if not is_sequence(like):
        return b.Add(first, second)
    body = b.subgraph(lambda inner, p, q: [inner.Add(p, q)], Variable("first"), Variable("second"))
    return b.SequenceMap(first, second, body=body)


def widened(b: Builder, tensor: Tensor) -> Tensor:
    """`tensor` in float32, if it is a narrower float."""
    if tensor.dtype is None or not dtypes.is_float(tensor.dtype) or np.dtype(tensor.dtype).itemsize > 2:
        return tensor
    result = b.cast(tensor, np.float32)
    result.dims = tensor.dims
    return result


def cast_like(b: Builder, values: Tensor, tensor: Tensor) -> Tensor:
    return b.CastLike(values, tensor) if tensor.dtype is None else b.cast(values, tensor.dtype)


def zeros_like(b: Builder, tensor: Tensor) -> Tensor:
    return b.Expand(b.like(0, tensor), b.shape(tensor))
