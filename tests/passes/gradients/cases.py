"""One row for each form of each op that has a gradient. `checking.Case` explains the notation."""

import numpy as np

from tests.passes.gradients.checking import case

IMAGE = {"x": "N,4,H,W", "smallest": 5}
RNN = {"x": "4,2,3", "generic": True}
LABELS = [[0, 2], [1, 1], [2, 0]]
SCAN_BODY = "body = b (T[] s, T[] e) => (T[] t, T[] o) {m = MatMul(s, w); a = Add(m, e); t = Tanh(a); o = Mul(t, e)}"
LOOP_BODY = (
    "body = b (int64 i, bool c, T[] s) => (bool d, T[] t, T[] o) {{m = Mul(s, w); t = Sin(m); o = Cos(m); d = {}}}"
)
BRANCHES = (
    "If<then_branch = a () => (T[] r) {r = Mul(x, w)}, else_branch = b () => (T[] q) {e = Exp(x); q = Add(e, x)}>"
)


def float32(*values):
    return np.array(values, np.float32)


ELEMENTWISE = [
    *(
        case(f"{op}(x)", x="N,3")
        for op in (
            *("Abs", "Asinh", "Atan", "Cos", "Cosh", "Erf", "Exp", "Identity", "Neg", "Sin", "Sinh", "Tanh", "Relu"),
            *("Sigmoid", "Softplus", "Softsign", "Mish", "Selu", "Gelu", 'Gelu<approximate="tanh">', "Dropout"),
            *("Celu<alpha=2.0>", "Elu<alpha=0.5>", "HardSigmoid<alpha=0.4,beta=0.3>", "LeakyRelu<alpha=0.2>"),
            *("Shrink<bias=0.2,lambd=0.7>", "ThresholdedRelu<alpha=0.3>", "Softmax", "LogSoftmax<axis=0>"),
        )
    ),
    *(case(f"{op}(x)", x="N,3 in -0.9:0.9") for op in ("Acos", "Asin", "Atanh", "Tan")),
    *(case(f"{op}(x)", x="N,3 in 1.1:3") for op in ("Acosh", "Log", "Reciprocal", "Sqrt")),
    *(case(f"{op}(x)", x="N,3 in -0.5:2", opset=29, in_onnxruntime=False) for op in ("Expm1", "Log1p")),
    *(case(f"{op}(a, b)", a="N,1,3", b="A,1 in 0.5:2") for op in ("Add", "Sub", "Mul", "Div", "Mod<fmod=1>")),
    *(case(f"{op}(a, b, c)", a="N,3", b="3", c="N,1") for op in ("Sum", "Mean", "Max", "Min")),
    case("HardSwish(x)", x="N,9 in -5:5"),
    case("Swish<alpha=1.5>(x)", x="N,3", opset=24),
    case("SwiGLU(a, b)", a="N,4", b="N,4", opset=28, in_onnxruntime=False),
    case("GeGLU(a, b)", a="N,4", b="N,4", opset=29, in_onnxruntime=False),
    case("Softmax<axis=1>(x)", x="N,2,3", opset=11),
    case("Pow(a, b)", a="N,3 in 0.5:2", b="3"),
    case("Pow(a, b)", a="N,3", b=3),
    case("PRelu(x, s)", x="N,3,A", s="3,1"),
    case("Clip(x, a, b)", x="N,9", a=" in -1:-0.5", b=" in 0.5:1"),
    case("Clip(x, , b)", x="N,9", b=""),
    case("Clip(x, a, b)", x="N,3", a=" in 0.5:1", b=" in -1:0"),
    case("Where(c, a, b)", c=[True, False, True], a="N,1", b="N,3"),
    case("d = Cast<to=11>(x); y = CastLike(d, x)", x="N,3"),
    case("Dropout(x, r, t)", x="N,3", r=0.5, t=False),
]

REDUCTIONS = [
    *(
        row
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
        for x in ["N,3,A in 0.5:2" if name == "LogSum" else "N,3,A"]
        for row in (case(f"Reduce{name}<keepdims=0>(x, a)", x=x, a=[0, -1]), case(f"Reduce{name}(x)", x=x))
    ),
    case("ReduceMean<keepdims=0>(x)", x="N,3"),
    case("ReduceMax<noop_with_empty_axes=1,keepdims=0>(x)", x="N,3"),
    case("ReduceMean<axes=[1]>(x)", x="N,3,A", opset=13),
    case("CumSum<exclusive=1>(x, a)", x="N,4", a=-1),
    case("CumSum<reverse=1>(x, a)", x="N,4", a=0),
    case("CumProd(x, a)", x="N,4", a=1, opset=26, generic=True),
    case("LogCumSumExp<axis=1>(x)", x="N,4", opset=29, in_onnxruntime=False),
    case("y, i = TopK<axis=0,largest=0>(x, k)", x="4,N", k=[2]),
]

SHAPES = [
    case("Reshape(x, s)", x="N,2,3", s=[0, -1]),
    case("Flatten<axis=2>(x)", x="N,2,A"),
    case("Squeeze(x, a)", x="N,1,A", a=[1]),
    case("Unsqueeze(x, a)", x="N,A", a=[0, -1]),
    case("Transpose<perm=[1,2,0]>(x)", x="N,2,A"),
    case("Expand(x, s)", x="N,1", s=[2, 1, 3]),
    case("Tile(x, r)", x="N,2", r=[2, 3]),
    case("Concat<axis=-2>(a, b, a)", a="A,3", b="B,3"),
    case("y, u, y2 = Split<axis=1>(x, s)", x="N,6", s=[1, 2, 3]),
    case("u, y = Split<num_outputs=2>(x)", x="5,N"),
    case("Trilu<upper=0>(x, k)", x="N,3,A", k=1),
    case("ReverseSequence(x, n)", x="4,2,N", n=[3, 4]),
    case("SpaceToDepth<blocksize=2>(x)", x="N,2,4,6"),
    *(case(f'DepthToSpace<blocksize=2,mode="{mode}">(x)', x="N,8,H,W") for mode in ("DCR", "CRD")),
    case("Pad(x, p, v)", x="N,4", p=[1, -1, 2, 1], v=""),
    *(case(f'Pad<mode="{m}">(x, p, , a)', x="N,4", p=[2, 3], a=[-1]) for m in ("reflect", "edge", "wrap")),
    case("CenterCropPad<axes=[0,2]>(x, s)", x="H,2,W", s=[2, 9], smallest=3),
    case("Range(a, b, c)", a=" in 0.1:0.2", b=3.5, c=" in 0.9:1"),
    case("Slice(x, s, e, a, t)", x="N,7", s=[-1, 0], e=[1, 9], a=[1, 0], t=[-2, 1]),
    case("Slice<starts=[1],ends=[3]>(x)", x="4,N", opset=9),
    case("Compress<axis=1>(x, c)", x="N,3", c=[True, False, True]),
    case("c = Greater(x, z); i = NonZero(c); t = Transpose(i); y = GatherND(x, t)", x="N,9", z=-1.0),
    case("Unique(x)", x="N,2"),
    case("Unique<axis=0>(x)", x="N,2"),
    *(case(f"Gather<axis={axis}>(x, i)", x="3,3,A", i=[[0, -1], [2, 2]]) for axis in (0, 1, -2)),
    case("Gather<axis=-1>(x, i)", x="N,3", i=np.int32(1)),
    case("GatherElements<axis=1>(x, i)", x="3,A", i=[[0, 0], [1, -1], [2, 1]], smallest=3),
    case("GatherND<batch_dims=1>(x, i)", x="2,3,A", i=[[[1], [1]], [[0], [-1]]]),
    case("ScatterElements<axis=1>(x, i, u)", x="2,4", i=[[0, 2], [-1, 1]], u="2,2"),
    case("ScatterND(x, i, u)", x="4,A", i=[[2], [0]], u="2,A"),
    case("Scatter(x, i, u)", x="3,2", i=[[0, 2]], u="1,2", opset=10),
    *(
        row
        for how in ("add", "mul", "max", "min")
        for row in (
            case(f'ScatterElements<reduction="{how}">(x, i, u)', x="3,2", i=[[0, 2], [0, 1]], u="2,2"),
            case(f'ScatterND<reduction="{how}">(x, i, u)', x="3,2", i=[[1], [1]], u="2,2"),
        )
    ),
    case('ScatterND<reduction="mean">(x, i, u)', x="3,2", i=[[1], [1]], u="2,2", opset=29, in_onnxruntime=False),
    case('TensorScatter<mode="circular">(c, u, i)', c="2,4,A", u="2,2,A", i=[3, 1], opset=24),
    case("OneHot<axis=0>(i, d, v)", i=[0, 2, -1], d=3, v="2"),
]

LINEAR = [
    *(
        case("MatMul(a, b)", a=a, b=b)
        for a, b in (("N,A,3", "3,4"), ("N,1,2,3", "A,3,B"), ("3", "N,3,2"), ("N,2,3", "3"), ("3", "3"), ("3", "3,2"))
    ),
    case("Gemm<alpha=0.5,beta=2.0,transA=1>(a, b, c)", a="3,N", b="3,4", c="4"),
    case("Gemm<transB=1>(a, b, c)", a="N,3", b="4,3", c="N,1", opset=9),
    case("Gemm<transA=1,transB=1>(a, b)", a="3,N", b="4,3"),
    case("Gemm<transA=1>(a, b, c)", a="N,3,A", b="3,4", c="4", opset=29, in_onnxruntime=False),
    case("Gemm<transB=1>(a, b)", a="3", b="4,3", opset=29, in_onnxruntime=False),
    case('Einsum<equation="bij,bjk->bik">(a, b)', a="N,2,3", b="N,3,A"),
    case('Einsum<equation="...ij, ...jk">(a, b)', a="N,2,2,3", b="1,2,3,4"),
    case('Einsum<equation="ij,k,j->i">(a, b, c)', a="N,3", b="A", c="3"),
    case('Einsum<equation="bii->b">(a)', a="N,3,3"),
    case('Einsum<equation="i,i">(a, b)', a="N", b="N"),
    case("Det(x)", x="N,3,3", generic=True),
    case("DFT<onesided=1>(x)", x="N,6,1", generic=True),
    case("STFT(x, s, w)", x="1,12,1", s=2, w="4", generic=True),
    case("DequantizeLinear<axis=0>(q, s)", q=np.int8([[1, -3], [7, 2]]), s="2", computes_in_float32=True),
    case(
        "f = Cast<to=1>(x); q, s, z = DynamicQuantizeLinear(f); y = CastLike(s, x)", x="N,3", computes_in_float32=True
    ),
]

WINDOWS = [
    case("Conv<pads=[1,0,2,1],strides=[2,1],dilations=[1,2]>(x, w, b)", w="3,4,3,2", b="3", **IMAGE),
    case("Conv<group=2,strides=[3,2]>(x, w)", w="6,2,2,3", **IMAGE),
    *(case(f'Conv<auto_pad="{p}",strides=[2,3]>(x, w)', w="2,4,3,2", **IMAGE) for p in ("SAME_UPPER", "SAME_LOWER")),
    case("Conv<group=2,pads=[3,3]>(x, w)", x="N,2,W", w="2,1,2"),
    case("Conv(x, w)", x="N,1,3,3,3", w="2,1,2,2,2"),
    case(
        "ConvTranspose<group=2,strides=[2,3],output_padding=[1,2],pads=[1,0,0,1]>(x, w, b)", w="4,3,3,2", b="6", **IMAGE
    ),
    case("ConvTranspose<dilations=[2],strides=[2],output_shape=[8]>(x, w)", x="N,2,3", w="2,1,3"),
    *(case(f'ConvTranspose<auto_pad="SAME_{p}",strides=[2]>(x, w)', x="N,2,W", w="2,1,3") for p in ("UPPER", "LOWER")),
    *(
        case(f"{op}<kernel_shape=[3,2],strides=[2,2],{form}>(x)", **IMAGE)
        for op in ("MaxPool", "AveragePool", "LpPool")
        for form in ("pads=[1,0,1,1],ceil_mode=1", 'auto_pad="SAME_LOWER"', "dilations=[2,1]")
    ),
    case("AveragePool<kernel_shape=[3],strides=[2],pads=[1,1],ceil_mode=1,count_include_pad=1>(x)", x="N,2,6"),
    case('AveragePool<kernel_shape=[4],auto_pad="SAME_UPPER",count_include_pad=1>(x)', x="N,2,6"),
    case("y, i = MaxPool<kernel_shape=[2,2],storage_order=1>(x)", **IMAGE),
    case("LpPool<kernel_shape=[2],p=3>(x)", x="N,2,5"),
    *(case(f"Global{kind}Pool(x)", x="N,2,H,W") for kind in ("Average", "Max", "Lp")),
    case(
        "p, i = MaxPool<kernel_shape=[2,2],strides=[2,2]>(x); y = MaxUnpool<kernel_shape=[2,2],strides=[2,2]>(p, i)",
        x="N,2,4,4",
    ),
    case("Col2Im<strides=[2,1],pads=[1,0,1,0]>(x, i, k)", x="N,8,9", i=[4, 4], k=[2, 2]),
    *(
        row
        for mode in ("nearest", "linear", "cubic")
        for row in (
            case(f'Resize<mode="{mode}">(x, , s)', x="N,2,H,W", s=float32(1, 1, 2, 0.75), smallest=3),
            case(
                f'Resize<mode="{mode}",axes=[2,3],coordinate_transformation_mode="align_corners">(x, , , s)',
                x="N,2,H,W",
                s=[7, 2],
                smallest=3,
            ),
        )
    ),
    case('Resize<mode="linear",antialias=1>(x, , , s)', x="1,2,H,W", s=[1, 2, 3, 2], smallest=6),
    case('Resize<mode="linear">(x, r, e, s)', x="1,2,H,W", r=float32(), e=float32(), s=[1, 2, 5, 6], opset=11),
    *(
        case(
            f'Resize<mode="{mode}",coordinate_transformation_mode="tf_crop_and_resize",extrapolation_value=3.0>(x,r,,s)',
            x="1,1,4,5",
            r=float32(0, 0, 0.3, 0.1, 1, 1, 1.3, 0.8),
            s=[1, 1, 3, 4],
        )
        for mode in ("nearest", "linear")
    ),
    case('Resize<axes=[2,3],keep_aspect_ratio_policy="not_larger">(x, , , s)', s=[9, 9], generic=True, **IMAGE),
    case("Upsample(x, s)", x="N,2,H,W", s=float32(1, 1, 2, 3), opset=9),
    case("GridSample(x, g)", x="2,2,H,W", g="2,3,2,2 in -1.1:1.1", generic=True),
    case("AffineGrid(t, s)", t="2,2,3", s=[2, 1, 3, 4]),
    case("RoiAlign<output_height=2,sampling_ratio=2>(x, r, i)", x="1,2,6,6", r=[[0.5, 1, 4, 5]], i=[0], generic=True),
    case("MaxRoiPool<pooled_shape=[2,2]>(x, r)", x="1,2,6,6", r=[[0.0, 1, 1, 4, 5]], generic=True),
    case("DeformConv(x, w, o)", x="1,2,3,3", w="2,2,2,2", o="1,8,2,2", generic=True),
]

STATISTICS = {"x": "N,3,A", "s": "3", "b": "3", "smallest": 2}
NORMALIZATIONS = [
    case("LayerNormalization(x, s)", x="N,A,4", s="4", opset=17),
    case("LayerNormalization<axis=1>(x, s, b)", x="N,2,4", s="2,4", b="2,4", opset=17),
    case("y, m, y2 = LayerNormalization<stash_type=11>(x, s)", x="N,4", s="4", generic=True, in_onnxruntime=False),
    case("RMSNormalization(x, s)", x="N,4", s="4", opset=23),
    case("InstanceNormalization(x, s, b)", **STATISTICS),
    case("GroupNormalization<num_groups=2>(x, s, b)", x="N,4,H,3", s="4", b="4"),
    case("BatchNormalization(x, s, b, m, v)", m="3", v="3 in 0.5:2", **STATISTICS),
    case("y, p, q = BatchNormalization<training_mode=1>(x, s, b, m, v)", m=np.zeros(3), v=np.ones(3), **STATISTICS),
    *(case(f"LpNormalization<p={p},axis=0>(x)", x="3,N") for p in (1, 2)),
    case("LRN<size=3,alpha=0.5>(x)", x="N,5,2,2"),
    case("MeanVarianceNormalization(x)", x="N,2,3,3"),
    *(
        case(f'{op}<reduction="{how}",ignore_index=1>(x, t, w)', x="3,3,2", t=LABELS, w="3 in 0.5:2")
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for how in ("mean", "sum", "none")
    ),
    case("y, y2 = SoftmaxCrossEntropyLoss(x, t)", x="3,A", t=[0, 2, 1], smallest=3),
    case("Attention<is_causal=1>(q, k, v)", q="N,4,A,4", k="N,2,A,4", v="N,2,A,3", opset=23),
    case(
        "Attention<q_num_heads=2,kv_num_heads=2,softcap=2.0>(q,k,v,m)",
        q="N,3,8",
        k="N,4,8",
        v="N,4,8",
        m="3,4",
        opset=23,
    ),
    case("Attention(q, q, q, m)", q="N,1,2,4", m=[[False, False], [True, True]], opset=23),
    case("y, y2, y3 = Attention(q, k, k, , p, p)", q="N,2,2,4", k="N,2,2,4", p="N,2,A,4", opset=24),
    case("RotaryEmbedding<interleaved=1>(x, c, s, p)", x="1,2,3,4", c="5,2", s="5,2", p=[[0, 4, 2]], opset=23),
]

CONTROL_FLOW = [
    *(case(f"y = {BRANCHES}(c)", x="N,3", w="3", c=taken) for taken in (True, False)),
    case(f"m = ReduceSum<keepdims=0>(x); c = Less(m, z); y = {BRANCHES}(c)", x="N,3", w="3", z=99.0),
    case(f"y, y2 = Scan<num_scan_inputs=1, {SCAN_BODY}>(h, x)", h="N,3", x="A,N,3", w="3,3"),
    case(
        "u, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],"
        f"scan_output_directions=[1], {SCAN_BODY}>(h, x)",
        h="2,3",
        x="2,4,3",
        w="3,3",
    ),
    case(f"y, y2 = Loop<{LOOP_BODY.format('Identity(c)')}>(n, t0, x)", x="N,3", w="3", n=3, t0=True, generic=True),
    case(f"y, y2 = Loop<{LOOP_BODY.format('Less(i, n)')}>(, t0, x)", x="N,3", w="3", n=2, t0=True, generic=True),
    case("y, y2 = RNN<hidden_size=2>(x, w, r)", w="1,2,3", r="1,2,2", **RNN),
    case("u, y = GRU<hidden_size=2>(x, w, r, b, n)", w="1,6,3", r="1,6,2", b="1,12", n=np.int32([4, 2]), **RNN),
    case(
        'y, u, y2 = LSTM<hidden_size=1,direction="bidirectional">(x,w,r,,,h,h)', w="2,4,3", r="2,4,1", h="2,2,1", **RNN
    ),
    case(
        "s = SplitToSequence(x); p = SequenceAt(s, i); q = SequenceAt(s, j); y = Mul(p, q)",
        x="3,N",
        i=0,
        j=-1,
        generic=True,
    ),
    case(
        "s = SequenceConstruct(a, b); t = SequenceInsert(s, a, i); e = SequenceErase(t);"
        "y = ConcatFromSequence<axis=0>(e)",
        a="A,2",
        b="B,2",
        i=-1,
        generic=True,
    ),
    case(
        "s = SplitToSequence<keepdims=0>(x); t = SequenceMap<body = b (T[] e) => (T[] o) {o = Mul(e, w)}>(s);"
        "y = ConcatFromSequence<axis=0>(t)",
        x="2,3",
        w="3",
        generic=True,
    ),
    case("o = Optional(x); y = OptionalGetElement(o)", x="N", generic=True),
]

FEATURES = [
    case(
        f"f = Cast<to=1>(x); r = ai.onnx.ml.{op}(f); y = CastLike(r, x)",
        x="N,2",
        generic=True,
        computes_in_float32=True,
    )
    for op in (
        "Scaler<offset=[1.0], scale=[3.0]>",
        'Normalizer<norm="L2">',
        "LinearRegressor<coefficients=[1.0, 2.0], intercepts=[0.5]>",
        "Imputer<imputed_value_floats=[1.0]>",
        "FeatureVectorizer<inputdimensions=[2]>",
    )
]

CASES = [*ELEMENTWISE, *REDUCTIONS, *SHAPES, *LINEAR, *WINDOWS, *NORMALIZATIONS, *CONTROL_FLOW, *FEATURES]
