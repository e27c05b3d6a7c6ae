"""Empty tensors, float16, integers and ops that ONNX has no cases for, compared with onnxruntime."""

import numpy as np
import pytest

from tests.lowering.ops.support import Fixed, check, integers, row, run
from tests.support import normal

ML = {"domain": "ai.onnx.ml"}
CLASSES = {"classlabels_ints": [7, 8, 9], "intercepts": [0.1, 0.2, 0.3]}
NO_INDICES = np.zeros(0, np.int64)
WITH_NAN = np.array([[1, np.nan, 3], [0, 0, 0], [-2, 5, 1]], np.float32)


def half(*shape, scale=1):
    return (scale * normal(*shape)).astype(np.float16)


def trees(prefix, ids, weights, **attrs):
    """A tree with three leaves, and one that is a single leaf."""
    return {
        "nodes_treeids": [0, 0, 0, 0, 0, 1],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 1, 0, 0, 0],
        "nodes_values": [-1.0, 0.0, 2.0, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 3, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0, 0],
        "nodes_missing_value_tracks_true": [0, 0, 1, 0, 0, 0],
        f"{prefix}_treeids": [0, 0, 0, 1],
        f"{prefix}_nodeids": [1, 3, 4, 0],
        f"{prefix}_ids": ids,
        f"{prefix}_weights": np.float32(weights),
        **attrs,
    }


EMPTY = [
    row("Add", normal(0, 3), normal(3)),
    row("ArgMax", normal(0, 3), axis=1),
    row("AveragePool", normal(0, 2, 4, 4), kernel_shape=[2, 2]),
    row("BatchNormalization", normal(0, 2, 3), *[normal(2) ** 2] * 4),
    row("Concat", normal(2, 0), normal(2, 3), axis=1),
    row("Conv", normal(0, 2, 4, 4), normal(3, 2, 1, 1)),
    row("Conv", normal(0, 2, 4, 4), normal(3, 2, 3, 3)),
    row("ConvTranspose", normal(0, 2, 4), normal(2, 3, 3), strides=[2]),
    row("CumSum", normal(2, 0), Fixed(1, np.int64), exclusive=1),
    row("Expand", normal(1, 3), [0, 1]),
    row("Flatten", normal(0, 2, 3)),
    row("Gather", normal(0, 3), NO_INDICES),
    row("Gather", normal(0, 3), np.array([1, 2]), axis=1),
    row("GatherElements", normal(2, 3), np.zeros((2, 0), np.int64), axis=1),
    row("GatherND", normal(2, 3), np.zeros((0, 2), np.int64)),
    row("Gemm", normal(0, 3), normal(3, 2), normal(2)),
    row("LayerNormalization", normal(0, 3), normal(3)),
    row("MatMul", normal(2, 0), normal(0, 3)),
    row("MaxPool", normal(0, 2, 4, 4), kernel_shape=[2, 2], outputs=2),
    row("Pad", normal(0, 2), [1, 0, 1, 0]),
    row("Range", *(Fixed(value, np.int64) for value in (5, 2, 1))),
    row("ReduceMax", normal(2, 0), [1]),
    row("ReduceSum", normal(2, 0), [1]),
    row("Reshape", normal(0, 6), [-1, 2, 3]),
    row("Resize", normal(0, 2, 3, 3), None, Fixed([1, 1, 2, 2])),
    row("RoiAlign", normal(1, 2, 4, 4), normal(0, 4), NO_INDICES),
    row("ScatterND", normal(2, 3), np.zeros((0, 1), np.int64), normal(0, 3)),
    row("Softmax", normal(2, 0)),
    row("Split", normal(3, 2), [0, 3], outputs=2),
    row("Tile", normal(2, 3), [0, 2]),
    row("TopK", normal(0, 3), [2], outputs=2),
    row("Trilu", normal(0, 3)),
]
# Sums and squares of these overflow float16.
HALF = [
    row("AveragePool", abs(half(1, 1, 8, 8, scale=9000)), kernel_shape=[8, 8]),
    row("BatchNormalization", half(2, 3, 4), *[half(3) ** 2] * 4),
    row("Conv", half(1, 4, 5, 5), half(2, 4, 3, 3)),
    row("CumSum", np.ones(5000, np.float16), Fixed(0, np.int64)),
    row("Gelu", half(9, scale=3)),
    row("GlobalAveragePool", abs(half(1, 1, 8, 8, scale=9000))),
    row("InstanceNormalization", half(2, 3, 9, scale=900), half(3), half(3)),
    row("LayerNormalization", half(2, 64, scale=900), half(64)),
    row("LogSoftmax", half(2, 9, scale=30)),
    row("MatMul", half(3, 512), half(512, 2)),
    row("Pow", abs(half(9)), np.float32(-1.5)),
    row("ReduceL2", half(2, 64, scale=900), [1]),
    row("ReduceMean", abs(half(2, 64, scale=9000)), [1]),
    row("Resize", half(1, 1, 3, 3), None, Fixed([1, 1, 2, 2]), mode="linear"),
    row("RMSNormalization", half(2, 64, scale=900), half(64), opset=23),
]
OTHERS = [
    row("Cast", np.array([200, -200, 2**40]), to=3),
    *(row(op, normal(2, 1500, 3), axis=1) for op in ("Softmax", "LogSoftmax")),
    row("Div", np.array([7, -7, 7, -7, 2**62 + 1]), np.array([2, 2, -2, -2, 1])),
    row("Einsum", integers(2, 3, 3), integers(3), equation="...ii, j -> ...j"),
    row("Gather", integers(200, dtype=np.int8), np.array([-200, 199], np.int32)),
    row("Hardmax", integers(3, 4, low=0, high=2, dtype=np.float32), axis=0),
    row("LRN", normal(2, 5, 3, 3), size=3, alpha=0.5),
    row("MatMul", integers(2, 3) * 2**28, integers(3) * 2**27 + 1),
    row("MaxPool", integers(1, 1, 5, 5, low=-128, high=0, dtype=np.int8), kernel_shape=[2, 2], pads=[1] * 4),
    row("MaxRoiPool", normal(2, 2, 6, 7), Fixed([[1, 0, 1, 5, 4], [0, 2, 2, 11, 9]]), pooled_shape=[2, 3]),
    row("Mod", integers(9), integers(9, low=1) * -1),
    row("OneHot", np.array([[0, -1], [5, 2]]), Fixed(3, np.int64), Fixed([2, 7]), axis=1),
    row("Pow", np.array([2, -1, 1, -3]), np.array([-1, -3, -5, 3])),
    row("Pow", np.array([3, 10], np.int32), np.array([19, 0.5], np.float32)),
    row("Pow", np.array([-2, 0.5], np.float32), np.array([3, -2])),
    row("Range", Fixed(0.1), Fixed(-1), Fixed(-0.3)),
    row("ScatterElements", normal(3), np.array([1, 1, -1]), normal(3, seed=1), reduction="mul"),
    row("Squeeze", normal(1, 2, 1), []),
    row("STFT", normal(2, 20, 1), Fixed(3, np.int64), normal(7), onesided=0),
    row("Conv", normal(2, 3, 6, 7), normal(3, 1, 3, 2), group=3, strides=[2, 1], dilations=[1, 3], pads=[0, 1, 2, 1]),
    row("MaxPool", integers(2, 2, 9, 9, dtype=np.float32), kernel_shape=[8, 8], pads=[1] * 4, outputs=2),
    row("FeatureVectorizer", normal(2, 3), normal(2, 1), inputdimensions=[2, 2], **ML),
    row("LinearClassifier", normal(9, 2), coefficients=normal(6), **CLASSES, post_transform="SOFTMAX", outputs=2, **ML),
    row("OneHotEncoder", integers(3, 2, low=0, high=5), cats_int64s=[4, 0, 2], **ML),
    row("TreeEnsembleRegressor", WITH_NAN, **trees("target", [0, 1, 1, 0], [1, 2, 3, 4]), n_targets=2, **ML),
    *(
        row("TreeEnsembleClassifier", WITH_NAN, outputs=2, **attrs, **ML)
        for attrs in (
            trees("class", [0, 1, 2, 0], [3, 2, 1, 0.5], classlabels_int64s=[7, 8, 9], base_values=[0.1, 0.2, 0.3]),
            trees("class", [0] * 4, [0.1, 0.6, 0.2, 0.1], classlabels_int64s=[7, 8]),
            trees("class", [0] * 4, [-1, 2, -3, 0.5], classlabels_int64s=[7, 8], post_transform="LOGISTIC"),
        )
    ),
    row("Imputer", WITH_NAN, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan, **ML),
    row("LabelEncoder", integers(99, high=70), keys_int64s=list(range(60, 0, -1)), values_floats=normal(60), **ML),
    row("LabelEncoder", WITH_NAN, keys_floats=[3.0, np.nan, 0.0], values_int64s=[4, 5, 6], **ML),
    row("LinearRegressor", normal(4, 3), coefficients=normal(6), intercepts=[1.0, 2.0], targets=2, **ML),
    *(row("Normalizer", np.nan_to_num(WITH_NAN), norm=norm, **ML) for norm in ("MAX", "L1", "L2")),
    row("Scaler", integers(2, 3), offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0], **ML),
]


@pytest.mark.parametrize("op, operands, options", EMPTY)
def test_empty(op, operands, options):
    check(op, *operands, **options)


@pytest.mark.parametrize("op, operands, options", HALF)
def test_float16(op, operands, options):
    check(op, *operands, tolerance=2e-3, **options)


@pytest.mark.parametrize("op, operands, options", OTHERS)
def test_others(op, operands, options):
    check(op, *operands, **options)


def test_reshape_infers_a_size_beside_an_empty_batch():
    assert run("Reshape", normal(0, 2, 3), [0, -1]).shape == (0, 6)


def test_attention_mask_of_length_one_broadcasts_at_opset_23_and_is_padded_later():
    query, key, value, mask = normal(1, 1, 2, 4), normal(1, 1, 3, 4), normal(1, 1, 3, 2), np.ones((2, 1), bool)
    unmasked = run("Attention", query, key, value, opset=23)
    np.testing.assert_allclose(run("Attention", query, key, value, mask, opset=23), unmasked, 1e-6)
    np.testing.assert_allclose(run("Attention", query, key, value, mask, opset=24), value[:, :, [0, 0]], 1e-6)


def test_stft_of_a_constant_frame_has_a_phase():
    spectrum = run("STFT", np.ones((1, 8, 1), np.float32), Fixed(8, np.int64), np.ones(8, np.float32))
    np.testing.assert_allclose(spectrum[0, 0, :, 0], [8, 0, 0, 0, 0], atol=1e-30)
    assert np.isfinite(spectrum[..., 1] / spectrum[..., 0]).all()


@pytest.mark.parametrize(
    "op, operands, options",
    [
        row("Shrink", np.int8([-4, 1, 2, 3]), bias=1.5, lambd=1.5),
        row("LayerNormalization", normal(2, 3), normal(3), stash_type=0),
        row("ReduceSum", normal(2, 3), [1, -1]),
        row("Scale", normal(2, 3), scale=2.0, opset=8),
        row("MeanVarianceNormalization", normal(2, 3, 4, 4), opset=8),
        row("MeanVarianceNormalization", normal(2, 3, 4, 4), across_channels=1, normalize_variance=0, opset=8),
        row("MaxPool", normal(1, 2, 1, 5), kernel_shape=[2, 2], strides=[2, 2], outputs=2),
        row("AveragePool", normal(1, 2, 2), kernel_shape=[3], strides=[2], count_include_pad=1),
    ],
)
def test_rare_forms(op, operands, options):
    check(op, *operands, **options)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("shape", [(3, 4), (1, 2)])
def test_pads_that_repeat_the_data_many_times(mode, shape):
    x = normal(*shape)
    np.testing.assert_array_equal(run("Pad", x, [7, 0, 1, 50], mode=mode), np.pad(x, [(7, 1), (0, 50)], mode))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("target", [(None, None, [2, 47]), (None, Fixed([1, 0.3]))])
def test_resize_with_positions_worked_out_on_the_device(mode, target, monkeypatch):
    monkeypatch.setattr("suture.lowering.ops.resize.MAX_HOST_LENGTH", 0)
    check("Resize", normal(2, 20), *target, mode=mode, antialias=int(mode != "nearest"))
