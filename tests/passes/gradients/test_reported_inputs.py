"""Inputs on which other tools fail. The rest are rows of `cases.py`."""

import numpy as np
import onnx
import pytest

import suture
from suture import passes
from tests.passes.gradients.checking import case, check, check_against_differences, differentiate
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime


def both_runtimes(graph, feed):
    results = suture.compile(graph)(feed)
    assert_same_outputs(results, run_onnxruntime(graph, feed), rtol=1e-4, atol=1e-5)
    return results


def test_nested_local_functions_equal_the_inlined_model():
    called = parse(
        """g (float[N,3] x) => (float[N,3] y) { h = local.Block<slope=0.3>(x, w)  y = local.Block<slope=0.1>(h, w) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Block<slope>(a, b) => (c) { m = MatMul(a, b)  c = local.Act<alpha: float = @slope>(m) }
        <domain: "local", opset_import: ["": 21]>
        Act<alpha>(a) => (c) { c = LeakyRelu<alpha: float = @alpha>(a) }""",
        imports=', "local": 1',
        w=normal(3, 3),
    )
    inlined = parse(
        """g (float[N,3] x) => (float[N,3] y) {
            m = MatMul(x, w)  h = LeakyRelu<alpha=0.3>(m)  n = MatMul(h, w)  y = LeakyRelu<alpha=0.1>(n) }""",
        w=normal(3, 3),
    )
    feed = {"x": normal(4, 3), "y_grad": normal(4, 3, seed=1)}
    expected = run_onnxruntime(differentiate(inlined, "y", ["w", "x"]), feed)
    assert_same_outputs(both_runtimes(differentiate(called, "y", ["w", "x"]), feed), expected)


def test_one_saved_graph_runs_at_any_size(tmp_path):
    text = "g (float[batch,seq,8] x) => (float[batch,seq,4] y) { m = MatMul(x, w)  y = Add(m, b) }"
    suture.save(differentiate(parse(text, w=normal(8, 4), b=normal(4)), "y", "*"), tmp_path / "gradient.onnx")
    onnx.checker.check_model(tmp_path / "gradient.onnx", full_check=True)
    for size in (1, 1), (3, 5):
        x, dy = normal(*size, 8), normal(*size, 4)
        found = run_onnxruntime(tmp_path / "gradient.onnx", {"x": x, "y_grad": dy})
        np.testing.assert_allclose(found["w_grad"], np.einsum("bsi,bso->io", x, dy), atol=1e-5)
        np.testing.assert_allclose(found["b_grad"], dy.sum((0, 1)), atol=1e-5)


def test_an_axis_may_broadcast_in_one_run_and_not_in_the_next():
    graph = differentiate(parse("g (float[N] a, float[N] b) => (float[N] y) { y = Mul(a, b) }"), "y", ["a", "b"])
    for size in 1, 3:
        a, b = normal(size), normal(3, seed=1)
        found = run_onnxruntime(graph, {"a": a, "b": b, "y_grad": np.ones(3, "f4")})
        np.testing.assert_allclose(found["a_grad"], b.reshape(size, -1).sum(1), atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "x", "expected"),
    [
        ("y = ReduceMin(x)", [1, 1, 2], [0.5, 0.5, 0]),
        ("y = Max(x, zero)", [-1, 0, 1], [0, 0.5, 1]),
        ("y = Celu(x)", [100, -100], [1, 0]),
        ("y = Softplus(x)", [100, -100], [1, 0]),
        ("y = ReduceL2(x)", [0, 0], [0, 0]),
        ("y = Sqrt(x)", [0, 4], [0, 0.25]),
        ("y = Relu(x)", [0, 1], [0, 1]),
        ("y = Abs(x)", [0, -1], [0, -1]),
        ("y = Clip(x, zero)", [-1, 0], [0, 1]),
        ("y = Pow(x, zero)", [0, 2], [0, 0]),
        ("y = ReduceProd(x)", [0, 2, 3], [6, 0, 0]),
        ("y = ReduceProd(x)", [0, 0, 3], [0, 0, 0]),
        ("c = Greater(x, zero)  r = Sqrt(x)  y = Where(c, r, zero)", [0, -1, 4], [0, 0, 0.25]),
        ("c = Greater(x, zero)  r = Log(x)  m = Mul(x, r)  y = Where(c, m, zero)", [0, -1, 1], [0, 0, 1]),
        ("c = Less(x, zero)  r = Exp(x)  y = Where(c, r, x)", [100], [1]),
        ("l = Log(zero)  m = Add(x, l)  s = Softmax(m)  c = IsNaN(s)  y = Where(c, zero, s)", [1, 2], [0, 0]),
    ],
)
def test_conventions_where_there_is_no_slope(nodes, x, expected):
    model = parse(f"g (float[N] x) => (float total) {{ {nodes} total = ReduceSum<keepdims=0>(y) }}", zero=np.float32(0))
    results = both_runtimes(differentiate(model, "total", "x"), {"x": np.float32(x)})
    np.testing.assert_allclose(results["x_grad"], expected, atol=1e-6)


def test_padded_steps_of_a_gru_get_zero():
    row = case("u, y = GRU<hidden_size=2>(x, w, r, , n)", x="5,2,3", w="1,6,3", r="1,6,2", n=np.int32([5, 2]))
    rng = row.rng()
    _, gradients = check_against_differences(row.model(np.float64), ["y"], ["x"], row.draw(rng), rng)
    assert not gradients["x"][2:, 1].any() and gradients["x"][:2, 1].all() and gradients["x"][:, 0].all()


def test_a_loop_with_a_fed_trip_count_reaches_the_weight_that_it_captures():
    model = parse(
        """g (int64 n, double[2] x) => (double[2] y) { y = Loop(n, , x) <body =
            b (int64 i, bool c, double[2] s) => (bool d, double[2] t) { d = Identity(c)  t = Mul(s, w) }> }""",
        w=np.array([2.0, 3.0]),
    )
    session = suture.compile(differentiate(model, "y", "w"))
    for n in 3, 0, 5:
        found = session({"n": np.array(n), "x": np.ones(2), "y_grad": np.ones(2)})["w_grad"]
        np.testing.assert_allclose(found, n * np.array([2.0, 3.0]) ** (n - 1))


def test_a_loop_that_stops_on_its_data():
    body = """b (int64 i, bool c, T[] s) => (bool d, T[] t) {
        t = Mul(s, w); m = ReduceSum<keepdims=0>(t); d = Less(m, limit) }"""
    check(case(f"Loop<body = {body}>(, go, x)", x="3 in 1:2", w="3 in 1.5:2", limit=40.0, go=True, generic=True))


def test_control_flow_nests():
    branches = "then_branch = p () => (T[] r) {r = Mul(s, w)}, else_branch = q () => (T[] u) {u = Sin(s)}"
    body = f"""b (T[] s, T[] e) => (T[] t) {{
        m = ReduceSum<keepdims=0>(e); c = Less(m, z); k = If<{branches}>(c); t = Add(k, e) }}"""
    check(case(f"Scan<num_scan_inputs=1, body = {body}>(h, x)", h="3", x="6,3", w="3", z=0.0))


@pytest.mark.parametrize(
    "frozen",
    [
        "v = DequantizeLinear(q, scale)  y = MatMul(h, v)",
        "y = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16>(h, packed, scales)",
    ],
)
def test_the_gradient_flows_past_a_frozen_quantized_weight(frozen):
    rng = np.random.default_rng(0)
    weights = {"q": rng.integers(-8, 8, (16, 2), np.int8), "packed": rng.integers(0, 256, (2, 1, 8), np.uint8)}
    weights |= {"scale": np.float32(0.5), "scales": np.float32([0.5, 0.25]), "w": np.eye(16, dtype="f4")}
    text = f"g (float[N,16] x) => (float[N,2] y) {{ h = MatMul(x, w)  {frozen} }}"
    model = parse(text, imports=', "com.microsoft": 1', **weights)
    dequantized = run_onnxruntime(model, {"x": np.eye(16, dtype="f4")})["y"]
    x, dy = normal(3, 16), normal(3, 2)
    found = suture.compile(differentiate(model, "y", "w"))({"x": x, "y_grad": dy})
    np.testing.assert_allclose(found["w_grad"], x.T @ dy @ dequantized.T, atol=1e-4)


def test_a_parameter_that_is_never_read_is_reported_once():
    text = "g (float[2] x) => (float[2] y, float[2] z) { r = Round(c)  s = Add(x, r)  y = Mul(s, a)  z = Mul(x, b) }"
    model = suture.load(parse(text, a=normal(2), b=normal(2), c=normal(2)))
    assert passes.Gradient("y").unreached(model) == ["b", "c"]
    with pytest.warns(UserWarning, match="'y' does not vary with 'b', 'c'") as caught:
        graph = differentiate(model, "y", "*")
    assert len(caught) == 1
    assert not np.asarray(both_runtimes(graph, {"x": normal(2), "y_grad": normal(2)})["b_grad"]).any()
