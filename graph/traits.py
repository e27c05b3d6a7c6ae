"""What passes need to know of an op in a graph whose shapes are all static."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .ir import Node, Tensor

# Each element of an output comes from the same element of each broadcast input.
ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor
    Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min
    Mish Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish
    Tan Tanh ThresholdedRelu Where Xor""".split()  # noqa: SIM905
)
# These treat each index of their first input's first axis by itself, unless they are in training mode.
BATCHED = frozenset(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth""".split()  # noqa: SIM905
)
# The elements keep their order.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
READS_ONLY_THE_SHAPE = frozenset({"Shape", "Size"})
_ALONG_ONE_AXIS = {"Hardmax", "LogSoftmax", "LpNormalization", "Softmax"}
_FROM_AN_AXIS_ON = {"LayerNormalization", "RMSNormalization"}


def is_static(node: Node) -> bool:
    """Whether all its inputs and outputs are tensors of a known shape, none of them empty."""
    return all(
        tensor.dims is not None and all(isinstance(size, int) and size > 0 for size in tensor.dims)
        for tensor in (*node.inputs, *node.outputs)
        if tensor.name
    )


def sizes(tensor: Tensor) -> tuple[int, ...]:
    """The dims of a static node's tensor."""
    return tensor.dims  # type: ignore[return-value]


def literal(tensor: Tensor) -> np.ndarray | None:
    """The value of a Constant node. An initializer has none here, since it can be swapped."""
    producer = tensor.producer
    return producer.attrs["value"].values if producer is not None and producer.kind == "Constant" else None


def integers(node: Node, position: int) -> list[int] | None:
    """The values of a constant input. An omitted one has none; None means that it is not constant."""
    if position >= len(node.inputs) or not node.inputs[position].name:
        return []
    values = literal(node.inputs[position])
    return None if values is None else values.ravel().tolist()


def mixed_axes(node: Node) -> tuple[int, ...] | None:
    """The axes of its first input that a reduction or normalization mixes. None for any other op."""
    rank = len(sizes(node.inputs[0])) if node.inputs else 0
    if node.kind in _ALONG_ONE_AXIS:
        return (node.attrs.get("axis", -1) % rank,)
    if node.kind in _FROM_AN_AXIS_ON:
        return tuple(range(node.attrs.get("axis", -1) % rank, rank))
    if node.kind in REDUCTIONS and (axes := integers(node, 1)) is not None:
        return tuple(
            sorted(axis % rank for axis in axes or (() if node.attrs.get("noop_with_empty_axes") else range(rank)))
        )
    return None


def is_projection(node: Node) -> bool:
    """Whether it multiplies each row of its first input by one matrix."""
    if node.kind == "Gemm":
        return not node.attrs.get("transA")
    return node.kind == "MatMul" and len(sizes(node.inputs[0])) >= 2 and len(sizes(node.inputs[1])) == 2


def flops(node: Node, sizes: Callable[[Tensor], Sequence[int]] = sizes) -> int:
    """The arithmetic of a matrix product or convolution, or of one gradient of it; zero for other ops."""
    kind = node.attrs.get("forward_op", node.kind)
    if kind in ("Conv", "ConvTranspose"):
        # A backward node's last input has the shape of the forward result.
        result = node.outputs[0] if kind == node.kind else node.inputs[-1]
        return 2 * math.prod(sizes(result if kind == "Conv" else node.inputs[0])) * math.prod(sizes(node.inputs[1])[1:])
    if kind in ("Gemm", "MatMul"):
        return 2 * math.prod(sizes(node.outputs[0])) * sizes(node.inputs[0])[0 if node.attrs.get("transA") else -1]
    return 0
