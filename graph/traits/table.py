"""One record of each op's properties. An op that is missing has a kernel of its own, and reads its inputs whole."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from . import arithmetic, axes


class Family(Enum):
    ELEMENTWISE = auto()  # each element of an output comes from the same element of each broadcast input
    RESHAPE = auto()  # the elements keep their order
    SHAPE = auto()  # reads no element
    REDUCTION = auto()
    NORMALIZATION = auto()  # mixes some axes, and keeps the shape
    IMAGE = auto()  # treats each index of the first axis by itself, unless it is in training mode
    PRODUCT = auto()
    LOSS = auto()
    OTHER = auto()


class Cost(IntEnum):
    """What XLA makes of an op."""

    FREE = auto()  # a way of reading, for the next kernel
    FUSED = auto()  # a few instructions, which are copied into each reader
    LIGHT = auto()  # part of a kernel that it shares with its neighbours
    KERNEL = auto()
    HEAVY = auto()  # a kernel whose arithmetic outweighs the memory that it reads


@dataclass(frozen=True)
class Traits:
    """`flops` is for a heavy op that is no product, since a product's arithmetic follows from its axes."""

    family: Family = Family.OTHER
    cost: Cost = Cost.KERNEL
    axis_map: axes.Rule | None = None
    flops: arithmetic.Rule | None = None
    is_quantized: bool = False


_ROWS = {
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip
    Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu
    Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    """: Traits(Family.ELEMENTWISE, Cost.FUSED, axes.broadcast),
    "Cast Identity": Traits(Family.ELEMENTWISE, Cost.FREE, axes.broadcast),
    "Flatten Reshape Squeeze Unsqueeze": Traits(Family.RESHAPE, Cost.FREE),
    "Shape Size": Traits(Family.SHAPE, Cost.LIGHT),
    "CastLike Constant Expand suture.PartlyRead": Traits(cost=Cost.FREE),
    "Transpose": Traits(cost=Cost.FREE, axis_map=axes.transposed),
    "Concat": Traits(cost=Cost.FUSED, axis_map=axes.along_axis),
    "Slice": Traits(cost=Cost.FUSED, axis_map=axes.sliced),
    "ConstantOfShape Gather Pad Range Split Tile": Traits(cost=Cost.LIGHT),
    "suture.After suture.MoveRows suture.PartlyRead suture.SumToShape": Traits(cost=Cost.LIGHT),
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": Traits(Family.REDUCTION, Cost.LIGHT, axes.reduced),
    "Hardmax LogSoftmax LpNormalization Softmax": Traits(Family.NORMALIZATION, Cost.KERNEL, axes.along_axis),
    "LayerNormalization RMSNormalization": Traits(Family.NORMALIZATION, Cost.KERNEL, axes.from_axis_on),
    "BatchNormalization": Traits(Family.IMAGE, Cost.FUSED, axes.by_example),
    """AveragePool DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization
    LpPool LRN MaxPool SpaceToDepth""": Traits(Family.IMAGE, Cost.KERNEL, axes.by_example),
    "Conv": Traits(Family.IMAGE, Cost.HEAVY, axes.by_example, arithmetic.convolution),
    "ConvInteger QLinearConv": Traits(Family.IMAGE, Cost.HEAVY, axes.by_example, arithmetic.convolution, True),
    "ConvTranspose": Traits(Family.IMAGE, Cost.HEAVY, axes.by_example, arithmetic.transposed_convolution),
    "suture.ChannelsLastConv": Traits(Family.IMAGE, Cost.HEAVY, axes.by_example, arithmetic.channels_last_convolution),
    "suture.PackedProduct": Traits(cost=Cost.HEAVY, flops=arithmetic.packed_product),
    "suture.ChannelsLastConvInteger suture.RoundedProduct": Traits(cost=Cost.HEAVY),
    "MatMul": Traits(Family.PRODUCT, Cost.HEAVY, axes.matmul),
    "MatMulInteger QLinearMatMul": Traits(Family.PRODUCT, Cost.HEAVY, axes.matmul, is_quantized=True),
    "Gemm": Traits(Family.PRODUCT, Cost.HEAVY, axes.gemm),
    "Einsum": Traits(Family.PRODUCT, Cost.HEAVY, axes.einsum),
    "Attention": Traits(cost=Cost.HEAVY, flops=arithmetic.cached_attention),
    "ai.onnx.preview.FlexAttention suture.FusedAttention": Traits(cost=Cost.HEAVY, flops=arithmetic.attention),
    "suture.CpuFusedAttention": Traits(cost=Cost.HEAVY, flops=arithmetic.attention),
    "suture.FusedAttentionGrad": Traits(cost=Cost.HEAVY, flops=arithmetic.attention_gradient),
    "GRU LSTM RNN": Traits(cost=Cost.HEAVY, flops=arithmetic.recurrence),
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": Traits(Family.LOSS),
}
TRAITS = {kind: traits for kinds, traits in _ROWS.items() for kind in kinds.split()}


def kinds_of(family: Family) -> frozenset[str]:
    return frozenset(kind for kind, traits in TRAITS.items() if traits.family is family)
