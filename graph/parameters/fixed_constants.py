"""Tells the constants of an architecture from its parameters, by how the graph uses them."""

import re

import numpy as np

from ..ir import Constant, Node, Tensor
from .module_paths import uses

_EVERY = range(16)

# Operands that configure an op rather than being learned.
_SETTINGS = {
    "Attention": (3,),
    "BatchNormalization": (3, 4),
    "CastLike": (1,),
    "Clip": (1, 2),
    "DequantizeLinear": (1, 2),
    "Dropout": (1,),
    "NegativeLogLikelihoodLoss": (2,),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1, 2),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
    "Upsample": (1,),
    "com.microsoft.GatherBlockQuantized": (2, 3),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.RotaryEmbedding": (2, 3),
} | dict.fromkeys(
    (
        *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonMaxSuppression", "NonZero", "Not"),
        *("OneHot", "QLinearConv", "QLinearMatMul", "Range", "Shape", "Size"),
    ),
    _EVERY,
)
_ARITHMETIC = {"Add", "Div", "Max", "Min", "Mul", "Sub", "Where"}
_LAYERS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_BUFFER_NAME = re.compile(r"(^|[._/])(mask|masked_bias|inv_freq|(cos|sin)_cached?|pe|mean|std|running_var|anchors)$")
_LEARNED_NAME = re.compile(r"(weight|bias|gamma|beta)$")
_MASKED_OUT = -1e4
_SAMPLE = 4096


def is_architectural(tensor: Constant) -> bool:
    """Whether a float initializer is a scalar, mask, scale, statistic or table of frequencies."""
    if not tensor.shape:
        return True
    computing = [(node, k) for node, k in uses(tensor) if not _is_setting(node, k)]
    if not computing:
        return bool(tensor.outputs)
    if all(_makes_angles(tensor, node) for node, _ in computing):
        return True
    if any(node.kind not in _ARITHMETIC for node, _ in computing):
        return False
    if len(tensor.shape) == 1 and _LEARNED_NAME.search(tensor.name):
        return False
    if tensor.weight.size == 1:
        return not any(_adds_bias(node) for node, _ in computing)
    return (
        bool(_BUFFER_NAME.search(tensor.name))
        or all(_standardizes_input(tensor, node) for node, _ in computing)
        or _is_mask(tensor, multiplies=all(node.kind != "Add" for node, _ in computing))
    )


def _is_setting(node: Node, position: int) -> bool:
    if node.kind == "Where":
        return position == 0
    if node.kind == "Mul" and "DynamicQuantizeLinear" in _producer_kinds(node):
        return True  # the scale of a quantized weight
    return position in _SETTINGS.get(node.kind, ())


def _producer_kinds(node: Node) -> set[str]:
    return {tensor.producer.kind for tensor in node.inputs if tensor.producer}


def _adds_bias(node: Node) -> bool:
    """Whether `node` adds to the result of a layer with weights, whose width may well be one."""
    layers = [tensor.producer for tensor in node.inputs if tensor.producer and tensor.producer.kind in _LAYERS]
    return node.kind == "Add" and any(_is_stored(operand) for layer in layers for operand in layer.inputs)


def _is_stored(tensor: Tensor) -> bool:
    while tensor.producer and tensor.producer.kind in ("Cast", "DequantizeLinear", "Identity", "Transpose"):
        tensor = tensor.producer.inputs[0]
    return isinstance(tensor, Constant)


def _is_vector(tensor: Constant) -> bool:
    return max(tensor.shape) == tensor.weight.size


def _makes_angles(tensor: Constant, node: Node) -> bool:
    """Whether `tensor` holds the frequencies of a rotary or sinusoidal embedding."""
    if node.kind not in ("Einsum", "MatMul", "Mul") or not _is_vector(tensor):
        return False
    readers = [reader for reader, _ in uses(node.outputs[0])]
    joined = [after for reader in readers if reader.kind == "Concat" for after, _ in uses(reader.outputs[0])]
    return {reader.kind for reader in readers + joined} - {"Concat", "Shape"} == {"Sin", "Cos"}


def _standardizes_input(tensor: Constant, node: Node) -> bool:
    """Whether `node` is part of `(image - mean) / deviation`, with one value for each channel."""
    if node.kind not in ("Sub", "Div") or len(tensor.shape) < 3 or not _is_vector(tensor):
        return False
    source = node.inputs[0]
    while source.producer and source.producer.kind in ("Cast", "Div", "Mul", "Sub", "Transpose"):
        source = source.producer.inputs[0]
    return not source.producer and not isinstance(source, Constant)


def _is_mask(tensor: Constant, multiplies: bool) -> bool:
    def is_on(values: np.ndarray) -> np.ndarray:
        return (values <= _MASKED_OUT) | (multiplies & (values == 1))

    values = tensor.values.reshape(-1)
    # The first few values rule out nearly every real weight, whose other pages are then never touched.
    if not all(((part == 0) | is_on(part)).all() for part in (values[:_SAMPLE], values)):
        return False
    return bool(is_on(values).any() and (values == 0).any())
