"""The oracle is fake quantization written in JAX. The gradient graph runs in onnxruntime, so it is portable."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.passes import Gradient, Pipeline
from tests.support import normal, op_types, parse, run_onnxruntime

f32, u8, i8 = np.float32, np.uint8, np.int8
W = np.random.default_rng(0).integers(-100, 100, (4, 3), i8)
FILTERS = np.random.default_rng(1).integers(-100, 100, (3, 2, 2, 2), i8)
TABLES = {"s": f32(0.013), "z": u8(100), "ys": f32(0.011), "yz": u8(120), "ws": f32([0.01, 0.02, 0.005])}
TABLES |= {"wz": np.zeros(3, i8), "w": W, "filters": FILTERS, "bias": np.int32([900, -2000, 40])}


def rounded(x, to=jnp.round):
    return x + jax.lax.stop_gradient(to(x) - x)


def fake(x, scale, zero, low=0, high=255):
    steps = rounded(x / scale) + f32(zero)
    return (jnp.where((steps < low) | (steps > high), jnp.clip(steps, low, high), steps) - f32(zero)) * scale


def dynamic(x):
    scale = (jnp.maximum(x.max(), 0) - jnp.minimum(x.min(), 0)) / 255
    return rounded(x / scale) * scale


def conv(x):
    return jax.lax.conv(x, FILTERS * TABLES["ws"][:, None, None, None], (1, 1), [(1, 1), (1, 1)])


def model_of(body, x, **tables):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    text = f"g (float[n, {', '.join(map(str, x.shape[1:]))}] x) => (float[] y) {{ {body.replace(';', chr(10))} }}"
    tables = {name: value for name, value in (TABLES | tables).items() if name in words}
    return parse(text, imports=', "com.microsoft": 1', **tables)


def check(body, reference, x, *, portable=True, **tables):
    model = model_of(body, x, **tables)
    y, pull_back = jax.vjp(reference, x)
    feed = {"x": x, "y_grad": normal(*y.shape, seed=3)}
    graph = Pipeline([Gradient("y", "x")]).run(model)
    expected = pull_back(feed["y_grad"])[0]
    assert np.abs(expected).max() > 0
    for found in (suture.compile(graph)(feed), *([run_onnxruntime(graph, feed)] if portable else [])):
        np.testing.assert_allclose(found["y"], y, atol=0.02)
        np.testing.assert_allclose(found["x_grad"], expected, atol=1e-4)


@settings(max_examples=6)
@given(st.sampled_from([np.uint8, np.int8, np.int16]), st.sampled_from(["all", "axis", "block"]), st.integers(0, 1))
def test_the_gradient_stops_where_a_value_saturates(dtype, form, axis):
    x, limits = normal(4, 4) * 2, np.iinfo(dtype)
    shape = {"all": (), "axis": (4,), "block": [(2, 4), (4, 2)][axis]}[form]
    scale = f32((np.abs(normal(*shape)) + 2) / (limits.max - limits.min))
    zero = np.asarray(np.abs(normal(*shape, seed=1)) * 40).astype(dtype)
    spread = {"all": lambda t: t, "axis": lambda t: np.expand_dims(t, 1 - axis), "block": lambda t: t.repeat(2, axis)}
    attributes = f"<axis = {axis}, block_size = {2 * (form == 'block')}>"
    body = f"q = QuantizeLinear{attributes}(x, s, z); y = DequantizeLinear{attributes}(q, s, z)"
    check(body, lambda x: fake(x, *map(spread[form], (scale, zero)), limits.min, limits.max), x, s=scale, z=zero)


S, Z, YS, YZ, WS = (TABLES[name] for name in ("s", "z", "ys", "yz", "ws"))
FORMS = {
    "dynamic": (
        "q, t, o = DynamicQuantizeLinear(x); i = MatMulInteger(q, w, o, wz); f = Cast<to = 1>(i); "
        "m = Mul(t, ws); y = Mul(f, m)",
        lambda x: dynamic(x) @ (W * WS),
    ),
    "dynamic, fused": ("y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz)", lambda x: dynamic(x) @ (W * WS)),
    "QLinearMatMul": (
        "q = QuantizeLinear(x, s, z); p = QLinearMatMul(q, s, z, w, ws, wz, ys, yz); y = DequantizeLinear(p, ys, yz)",
        lambda x: fake(fake(x, S, Z) @ (W * WS), YS, YZ),
    ),
    "QGemm and QLinearAdd": (
        "q = QuantizeLinear(x, s, z); p = com.microsoft.QGemm(q, s, z, w, ws, wz, bias, ys, yz); "
        "r = com.microsoft.QLinearAdd(p, ys, yz, p, ys, yz, s, z); y = DequantizeLinear(r, s, z)",
        lambda x: fake(2 * fake(fake(x, S, Z) @ (W * WS) + TABLES["bias"] * S * WS, YS, YZ), S, Z),
    ),
    "moves": (
        "q = QuantizeLinear(x, s, z); t = Transpose(q); a, b = Split<num_outputs = 2>(t); "
        "c = Concat<axis = 0>(b, b, a); y = DequantizeLinear(c, s, z)",
        lambda x: fake(x, S, Z).T[np.array([2, 3, 2, 3, 0, 1])],
    ),
    "in a branch": (
        "q = QuantizeLinear(x, s, z); c = Greater(s, ys); y = If(c) <"
        "then_branch = a () => (float[] u) { u = DequantizeLinear(q, s, z) }, "
        "else_branch = b () => (float[] v) { v = Neg(x) }>",
        lambda x: fake(x, S, Z),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_integer_ops(name):
    check(*FORMS[name], normal(5, 4))


@pytest.mark.slow
def test_convolutions_and_pooling():
    x = normal(2, 2, 3, 3)
    body = (
        "q = QuantizeLinear(x, s, z); c = QLinearConv<pads = [1, 1, 1, 1]>(q, s, z, filters, ws, wz, ys, yz, bias); "
        "p = MaxPool<kernel_shape = [1, 1], strides = [2, 2]>(c); y = DequantizeLinear(p, ys, yz)"
    )
    bias = (TABLES["bias"] * S * WS)[:, None, None]
    check(body, lambda x: fake(conv(fake(x, S, Z)) + bias, YS, YZ)[..., ::2, ::2], x)
    body = (
        "q, t, o = DynamicQuantizeLinear(x); i = ConvInteger<pads = [1, 1, 1, 1]>(q, unsigned, o, middle); "
        "f = Cast<to = 1>(i); m = Mul(t, column); y = Mul(f, m)"
    )
    tables = {"unsigned": (FILTERS.astype(int) + 128).astype(u8), "middle": u8(128), "column": WS[:, None, None]}
    check(body, lambda x: conv(dynamic(x)), x, **tables)


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s, z); y = DequantizeLinear(q, s, z)",
        "d = Div(x, s); q = Cast<to = 17>(d); f = Cast<to = 1>(q); y = Mul(f, s)",
    ],
)
def test_float8(body):
    def reference(x):
        steps = jnp.clip(x * 256, -448, 448)
        return rounded(steps, lambda steps: steps.astype(ml_dtypes.float8_e4m3fn).astype(f32)) / 256

    check(body, reference, normal(5, 4) * 2, s=f32(1 / 256), z=np.zeros((), ml_dtypes.float8_e4m3fn))


@pytest.mark.slow
def test_inside_a_loop():
    body = (
        'y = Loop(twice, "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) { d = Identity(c); '
        "h = Add(v, v); q = QuantizeLinear(h, s, z); u = DequantizeLinear(q, s, z) }>"
    )
    check(body, lambda x: fake(2 * fake(2 * x, S, Z), S, Z), normal(5, 4), portable=False, twice=np.array(2))


def test_a_scale_is_learned_and_the_forward_pass_stays():
    x, dy = normal(5, 4), normal(5, 4, seed=3)
    model = model_of("q = QuantizeLinear(x, s, z); y = DequantizeLinear(q, s, z)", x)
    graph = Pipeline([Gradient("y", "s")]).run(model)
    assert (graph.graph.outputs[0].producer.op, graph.functions) == ("DequantizeLinear", [])
    assert op_types(graph).count("QuantizeLinear") == 1
    expected = jax.grad(lambda s: (fake(x, s, Z) * dy).sum())(S)
    np.testing.assert_allclose(run_onnxruntime(graph, {"x": x, "y_grad": dy})["s_grad"], expected, rtol=1e-4)


@pytest.mark.parametrize("options", [{"stop": "q"}, {"straight_through": False}])
def test_it_can_be_stopped(options):
    x = normal(5, 4)
    model = model_of("q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); y = Add(d, x)", x)
    graph = Pipeline([Gradient("y", "x", **options)]).run(model)
    np.testing.assert_array_equal(run_onnxruntime(graph, {"x": x, "y_grad": x})["x_grad"], x)
