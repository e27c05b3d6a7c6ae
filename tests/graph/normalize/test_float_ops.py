import numpy as np
import onnx
import pytest

import suture
from suture import passes
from tests.graph.normalize.cases import assert_matches, one_node
from tests.support import assert_same_outputs, normal, op_types, parse, run_onnxruntime

X, SKIP, GAMMA, BETA, BIAS = normal(2, 3, 8), normal(2, 3, 8, seed=1), *normal(3, 8)
IDS = np.array([[1, 4, 2], [0, 3, 3]], np.int32)
TABLES = [normal(5, 8), normal(6, 8)]
MICROSOFT = ', "com.microsoft": 1'
CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, BIAS], {}),
    ("FastGelu", [X, BIAS], {}),
    ("QuickGelu", [X], {"alpha": 1.3}),
    ("LayerNormalization", [X, GAMMA, BETA], {"domain": "", "version": 11, "epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [X, normal(3, 8)], {"domain": "", "version": 14, "axis": 1, "outputs": 2}),
    ("SkipLayerNormalization", [X, SKIP[0], GAMMA, BETA, BIAS], {"outputs": ["y", "", "", "sum"]}),
    ("SkipLayerNormalization", [X, SKIP, GAMMA], {"outputs": 4}),
    ("SkipSimplifiedLayerNormalization", [X, SKIP, GAMMA, BIAS], {"outputs": 4, "epsilon": 0.1}),
    (
        "EmbedLayerNormalization",
        [IDS, IDS % 2, *TABLES, normal(2, 8), GAMMA, BETA, np.sign(IDS)],
        {"outputs": 3, "stored": range(2, 7)},
    ),
    (
        "EmbedLayerNormalization",
        [IDS, None, *TABLES, None, GAMMA, BETA, None, IDS[:1]],
        {"outputs": 2, "stored": range(2, 7)},
    ),
    (
        "EmbedLayerNormalization",
        [IDS, None, *TABLES, normal(2, 8), GAMMA, BETA],
        {"outputs": 2, "stored": range(2, 7)},
    ),
    ("FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [normal(3, 2, 4, 5), normal(2, 4, 3, 6)], {"transA": 1, "transBatchA": 1}),
    ("FusedGemm", [X[0], SKIP[0]], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedConv", [normal(1, 2, 5, 5), normal(3, 2, 3, 3), normal(3), normal(1, 3, 3, 3)], {"activation": "Relu"}),
    (
        "FusedConv",
        [normal(1, 2, 5, 5), normal(3, 2, 3, 3)],
        {"activation": "Clip", "activation_params": [0.0, 2.0], "pads": [1] * 4},
    ),
]


@pytest.mark.parametrize(("op", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_matches_onnxruntime(op, inputs, options):
    assert_matches(*one_node(op, inputs, **options))


def test_half_precision_is_normalized_in_float32():
    inputs = [(X * 300).astype(np.float16), GAMMA.astype(np.float16)]  # the squares overflow float16
    assert_matches(*one_node("SimplifiedLayerNormalization", inputs, domain="", version=14), atol=4e-3)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "body"),
    [
        ("BiasAdd", [X, BIAS, SKIP], {}, "t = Add(in0, in1) out0 = Add(t, in2)"),
        ("GemmFastGelu", [X, normal(8, 4)], {}, 't = MatMul(in0, in1) out0 = Gelu<approximate="tanh">(t)'),
        (
            "BiasSplitGelu",
            [X, BIAS],
            {},
            "t = Add(in0, in1) u, v = Split<axis=2, num_outputs=2>(t) w = Gelu(v) out0 = Mul(u, w)",
        ),
        (
            "GroupNorm",
            [normal(2, 3, 3, 8), GAMMA, BETA],
            {"groups": 2, "activation": 1},
            "t = Transpose<perm=[0,3,1,2]>(in0) u = GroupNormalization<num_groups=2>(t, in1, in2)"
            " v = Transpose<perm=[0,2,3,1]>(u) w = Sigmoid(v) out0 = Mul(v, w)",
        ),
    ],
)
def test_ops_that_onnxruntime_has_only_for_gpus(op, inputs, attrs, body):
    model, feed = one_node(op, inputs, version=21, **attrs)
    reference = parse(f"g () => () {{ {body} }}")
    reference.graph.input.extend(model.graph.input)
    reference.graph.output.extend(model.graph.output)
    assert_matches(model, feed, run_onnxruntime(reference, feed))


def layers(count):
    """A stack in which each layer's ranks are known only once the layer before has been rewritten."""
    body = "".join(
        f"""q{k} = com.microsoft.FastGelu(x{k})
            r{k} = Add(q{k}, x{k})
            a{k} = com.microsoft.MultiHeadAttention<num_heads=2>(r{k}, r{k}, r{k})
            x{k + 1} = com.microsoft.SkipLayerNormalization(a{k}, x{k}, gamma)\n"""
        for k in range(count)
    )
    return parse(f"g (float[B,S,8] x0) => (float[B,S,8] x{count}) {{ {body} }}", 14, imports=MICROSOFT, gamma=GAMMA)


def test_a_stack_is_rewritten_whole_and_holds_for_any_shape():
    rewritten = passes.Pipeline("simplify").run(layers(3))
    onnx.checker.check_model(rewritten.to_proto(), full_check=True)
    assert list(rewritten.opsets) == [""]
    for feed in ({"x0": X}, {"x0": normal(1, 1, 8)}):
        assert_same_outputs(run_onnxruntime(rewritten, feed), run_onnxruntime(layers(3), feed), atol=2e-5)


def test_a_node_of_unknown_rank_is_expanded_when_it_is_traced():
    text = "g (float[] x) => (float[] y) { y = com.microsoft.FusedMatMul<transB=1>(x, x) }"
    model = parse(text, imports=MICROSOFT)
    assert op_types(passes.Pipeline("simplify").run(model)) == ["FusedMatMul"]
    session = suture.compile(model)
    for x in (X, X[0]):
        np.testing.assert_allclose(session({"x": x})["y"], x @ x.swapaxes(-1, -2), atol=1e-5)


def test_gradients_flow_through_fused_ops():
    model, cotangent, direction = layers(1), normal(2, 3, 8, seed=2), normal(2, 3, 8, seed=3)
    differentiated = passes.Pipeline([passes.Gradient(wrt="x0")]).run(model)
    gradient = suture.compile(differentiated)({"x0": X, "x1_grad": cotangent})["x0_grad"]
    ahead, behind = (run_onnxruntime(model, {"x0": X + step * direction})["x1"] for step in (2e-3, -2e-3))
    assert np.vdot(gradient, direction) == pytest.approx(np.vdot(ahead - behind, cotangent) / 4e-3, rel=1e-2)
