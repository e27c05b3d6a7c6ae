"""Old opsets: the upgraded model is valid, and computes what the old one did, in Suture and in onnxruntime."""

import numpy as np
import onnx
import pytest

import suture
from suture.graph import normalize
from suture.graph.normalize.opsets import has_upgrade
from suture.graph.schemas import MIN_OPSET
from suture.lowering.registry import RULES
from tests.lowering.ops.support import Fixed, describe, one_node, row
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

X = normal(2, 4, 5, 6)
STATISTICS = [normal(4, seed=seed) ** 2 for seed in range(4)]
NOTHING = Fixed([])

# onnxruntime runs these as they are written.
SINCE_7 = [
    row("BatchNormalization", X, *STATISTICS, opset=7, spatial=1),
    row("BatchNormalization", X, *(normal(4, 5, 6, seed=seed) ** 2 for seed in range(4)), opset=7, spatial=0),
    row("BatchNormalization", X, *STATISTICS, opset=9, momentum=0.5),
    row("Clip", X, opset=7, min=-0.5),
    row("Clip", X, opset=10, min=-0.5, max=0.1),
    row("DFT", normal(2, 8, 4, 1), opset=17),
    row("DFT", normal(2, 3, 4, 2), Fixed(8, np.int64), opset=17, axis=2, inverse=1),
    *(row("Dropout", X, opset=opset, outputs=outputs, ratio=0.3) for opset in (7, 10) for outputs in (1, 2)),
    row("Gemm", normal(2, 3), normal(3, 4), normal(4), opset=7, alpha=2.0),
    row("GridSample", X, normal(2, 3, 3, 2), opset=16),
    row("GridSample", X, normal(2, 3, 3, 2), opset=16, mode="bicubic"),
    *(row(op, X, opset=11) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    *(row(op, X, opset=14) for op in ("HardSwish", "Shrink", "Softsign", "ThresholdedRelu")),
    row("Mish", X, opset=18),
    row("HammingWindow", Fixed(8, np.int64), opset=17),
    row("Softmax", X, opset=7, axis=3),
    row("MaxPool", X, opset=8, outputs=2, kernel_shape=[2, 2]),
    row("MeanVarianceNormalization", X, opset=9),
    row("Pad", X, opset=7, pads=[0, 0, 1, 2, 0, 0, 2, 1], value=3.0),
    row("Pad", X, opset=10, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
    row("ReduceMean", X, opset=7, axes=[1, 2], keepdims=0),
    row("ReduceL2", X, opset=17),
    row("ReduceSum", X, opset=11, axes=[-1]),
    *(row("Resize", X, Fixed([1, 1, 1.7, 0.6]), opset=10, mode=mode) for mode in ("nearest", "linear")),
    row("Resize", X, Fixed([1, 1, 2, 2.5]), opset=10),
    row("Resize", X, np.float32([1, 1, 0.7, 2]), opset=10),
    row("Resize", X, NOTHING, Fixed([1, 1, 2, 1.5]), opset=11, mode="cubic"),
    row("Resize", X, NOTHING, NOTHING, [2, 4, 3, 9], opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"),
    row("Resize", X, NOTHING, NOTHING, [2, 4, 3, 9], opset=13, mode="linear"),
    row("RoiAlign", X, Fixed([[0, 1, 4, 3]]), [1], opset=10, output_height=2, output_width=2),
    row("Scatter", normal(3, 2), np.array([[2, 0]]), normal(1, 2), opset=9),
    row("Slice", X, opset=9, starts=[1, -3], ends=[1000, -1], axes=[0, 3]),
    row("Slice", X, opset=7, starts=[1], ends=[2]),
    row("Split", X, opset=7, outputs=2, axis=1, split=[1, 3]),
    row("Split", X, opset=13, outputs=3, axis=3),
    row("Squeeze", normal(1, 3, 1), opset=11, axes=[-1]),
    row("TopK", X, opset=9, outputs=2, k=2),
    row("Unsqueeze", X, opset=7, axes=[0, 5]),
    *(row("Upsample", X, Fixed([1, 1, 2, 1.5]), opset=9, mode=mode) for mode in ("nearest", "linear")),
    row("Upsample", X, opset=7, scales=[1.0, 1.0, 3.0, 2.0]),
    row("Affine", X, opset=7, alpha=2.0, beta=3.0),
    row("Crop", X, opset=7, border=[1, 2, 0, 1]),
    row("Crop", X, opset=7, border=[1, 2, 0, 0], scale=[2, 3]),
    row("DynamicSlice", X, [1], [3], [2], opset=9),
    row("ImageScaler", X, opset=7, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    row("ParametricSoftplus", X, opset=7, alpha=2.0, beta=3.0),
    row("ScaledTanh", X, opset=7, alpha=2.0, beta=3.0),
]


def grouped():
    groups = X.reshape(2, 2, -1)
    standard = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    return (standard * normal(2, 1) + normal(2, 1)).reshape(X.shape)


# onnxruntime refuses these, so NumPy says what is right.
REFUSED = [
    (*row("Add", X, normal(4, 5), opset=6, broadcast=1, axis=1), X + normal(4, 5)[..., None]),
    (*row("Greater", X, normal(6), opset=1, broadcast=1), normal(6) < X),
    (*row("Cast", X, opset=5, to="DOUBLE"), X.astype(np.float64)),
    (*row("Concat", X, X, opset=3), np.concatenate([X, X], 1)),
    (*row("Dropout", X, opset=6, is_test=1), X),
    (*row("GroupNormalization", X, *[normal(2, 1).ravel()] * 2, opset=18, num_groups=2), grouped()),
    (*row("Pad", normal(2), opset=1, paddings=[1, 0]), np.pad(normal(2), (1, 0))),
    (*row("PRelu", X, normal(4), opset=6), np.where(X > 0, X, X * normal(4)[:, None, None])),
    (*row("Relu", X, opset=5, consumed_inputs=[0]), np.maximum(X, 0)),
    (*row("Reshape", X, opset=4, shape=[0, -1]), X.reshape(2, -1)),
    (*row("Upsample", X, opset=6, height_scale=2.0, width_scale=1.0), X.repeat(2, 2)),
]

SCAN = """
scan (float[2, 3] start, float[2, 4, 3] steps, int64[2] lengths) => (float[2, 3] last, float[2, 4, 1] all) {{
    last, all = Scan <num_scan_inputs = 1, directions = [{backward}], body = step (float[3] old, float[3] x) => (
        float[3] new, float[1] first) {{
        mixed = Mul(old, x)
        new = Clip <min = -1.0> (mixed)
        first = Slice <starts = [0], ends = [1]> (new)
    }}> ({lengths}, start, steps)
}}"""


def assert_upgrade_gives(expected, proto, feed):
    assert_same_outputs(suture.compile(proto)(feed), expected, 1e-5, 1e-5)
    proto.graph.ClearField("output")
    proto.graph.output.extend(describe(name, value) for name, value in expected.items())
    model = suture.load(proto)
    normalize(model)
    assert model.opsets[""] == MIN_OPSET
    onnx.checker.check_model(model.to_proto(), full_check=True)
    assert_same_outputs(run_onnxruntime(model, feed), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("op, operands, options", SINCE_7)
def test_upgrade_matches_onnxruntime(op, operands, options):
    proto, feed = one_node(op, *operands, **options)
    assert_upgrade_gives(run_onnxruntime(proto, feed), proto, feed)


@pytest.mark.parametrize("op, operands, options, expected", REFUSED)
def test_upgrade_matches_numpy(op, operands, options, expected):
    assert_upgrade_gives({"y0": expected}, *one_node(op, *operands, **options))


def test_batch_normalization_with_five_outputs_trains():
    scale, bias, mean, variance = STATISTICS
    own_mean, own_variance = X.mean((0, 2, 3)), X.var((0, 2, 3))
    y = ((X.swapaxes(1, 3) - own_mean) / np.sqrt(own_variance + 1e-5) * scale + bias).swapaxes(1, 3)
    expected = [y, 0.9 * mean + 0.1 * own_mean, 0.9 * variance + 0.1 * own_variance, own_mean, own_variance]
    proto, feed = one_node("BatchNormalization", X, *STATISTICS, opset=9, outputs=5)
    assert_upgrade_gives({f"y{position}": value for position, value in enumerate(expected)}, proto, feed)


@pytest.mark.parametrize("backward", [0, 1])
@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_with_a_batch_axis(lengths, backward):
    proto = parse(SCAN.format(lengths=lengths, backward=backward), opset=8)
    feed = {"start": normal(2, 3), "steps": normal(2, 4, 3), "lengths": np.array([4, 2])}
    assert_upgrade_gives(run_onnxruntime(proto, feed), proto, feed)


def test_the_function_bodies_in_use_need_no_upgrade():
    """A body is lowered as it stands, so one written for an old opset must hold only ops that have not changed."""
    for schema in onnx.defs.get_all_schemas():
        version = max(schema.function_opset_versions, default=MIN_OPSET)
        if version < MIN_OPSET and schema.name not in RULES:
            body = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
            assert not [node.op_type for node in body.node if has_upgrade(node.op_type, version)], schema.name
