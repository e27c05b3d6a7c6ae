import jax
import jax.numpy as jnp
import numpy as np
import pytest

import suture
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

CLASSIFIER = parse(
    """g (int64[batch, 3] ids) => (float[batch, 2] y, int64[batch] best, int64[batch, 3] far) {
        rows = Gather(table, ids)
        top, order = TopK<axis = 1>(rows, two)
        sums = CumSum(top, one)
        picked = GatherElements<axis = 1>(rows, order)
        both = Mul(sums, picked)
        pooled = ReduceMax<keepdims = 0>(both, axes)
        y = MatMul(pooled, w)
        best = ArgMax<axis = 1, keepdims = 0>(y)
        far = Add(ids, big)
    }""",
    table=normal(7, 4),
    w=normal(4, 2),
    one=np.int64(1),
    two=np.array([2]),
    axes=np.array([1]),
    big=np.int64(2**32),
)
IDS = np.array([[0, 3, 6], [2, 1, 5]])
SQUARE = parse("g (double[n, 3] x) => (double[n, 3] y) { y = MatMul(x, w) }", w=normal(3, 3, dtype=np.float64))


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    precision = jax.config.jax_default_matmul_precision
    with jax.enable_x64(request.param):
        yield
        assert jax.config.jax_enable_x64 == request.param
        assert jax.config.jax_default_matmul_precision == precision


def loss_by_onnxruntime(**changed):
    model = suture.load(CLASSIFIER)
    for name, value in changed.items():
        model.initializers[name].values = value
    return run_onnxruntime(model, {"ids": IDS})["y"].astype(np.float64).sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_outputs_keep_their_types(x64, transform):
    apply, params = suture.to_jax(CLASSIFIER)
    assert list(params) == ["table", "w"]
    found = transform(apply)(params, {"ids": IDS})
    for name, expected in run_onnxruntime(CLASSIFIER, {"ids": IDS}).items():
        np.testing.assert_allclose(np.asarray(found[name]), expected, 1e-5, strict=True)


@pytest.mark.parametrize(
    "gradient", [jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f)), jax.jacfwd]
)
def test_gradient_matches_finite_differences(x64, gradient):
    apply, params = suture.to_jax(CLASSIFIER)
    found = gradient(lambda params, ids: apply(params, {"ids": ids})["y"].sum())(params, IDS)
    for name, value in params.items():
        value, step = np.asarray(value), 1e-3 * normal(*value.shape, seed=1)
        change = loss_by_onnxruntime(**{name: value + step}) - loss_by_onnxruntime(**{name: value - step})
        np.testing.assert_allclose((np.asarray(found[name]) * step).sum(), change / 2, rtol=1e-2)


@pytest.mark.parametrize("batched", [jax.vmap, lambda f: jax.jit(jax.vmap(f)), lambda f: jax.vmap(jax.jit(f))])
def test_vmap(x64, batched):
    apply, params = suture.to_jax(CLASSIFIER)
    found = batched(lambda ids: apply(params, {"ids": ids}))(IDS[:, None])
    for name, expected in run_onnxruntime(CLASSIFIER, {"ids": IDS}).items():
        np.testing.assert_allclose(np.asarray(found[name])[:, 0], expected, 1e-5, strict=True)


def test_gradients_for_each_example(x64):
    apply, params = suture.to_jax(CLASSIFIER)
    gradient = jax.grad(lambda params, ids: apply(params, {"ids": ids})["y"].sum())
    each = jax.jit(jax.vmap(gradient, (None, 0)))(params, IDS[:, None])
    np.testing.assert_allclose(each["table"].sum(0), jax.jit(gradient)(params, IDS)["table"], 1e-5, 1e-6)


def test_float64_is_exact_unless_jax_cuts_it_first():
    apply, params = suture.to_jax(SQUARE)
    x = normal(2, 3, dtype=np.float64)
    expected = x @ np.asarray(params["w"])
    np.testing.assert_allclose(np.asarray(apply(params, {"x": x})["y"]), expected, 1e-14, strict=True)
    with jax.enable_x64(True):
        np.testing.assert_allclose(np.asarray(jax.jit(apply)(params, {"x": x})["y"]), expected, 1e-14, strict=True)
        gradient = jax.grad(lambda params: apply(params, {"x": x})["y"].sum())(params)["w"]
    np.testing.assert_allclose(np.asarray(gradient), np.tile(x.sum(0)[:, None], 3), 1e-14, strict=True)
    with pytest.warns(UserWarning, match="enable_x64"):
        np.testing.assert_allclose(np.asarray(jax.jit(apply)(params, {"x": x})["y"]), expected, 1e-5, strict=True)


def test_loop_with_a_condition_is_differentiable():
    model = parse(
        """g (float[2] x) => (float[2] y) {
            y = Loop(most, yes, x) <body = b (int64 i, bool c, float[2] v) => (bool go, float[2] u) {
                u = Mul(v, w)
                top = ReduceMax<keepdims = 0>(u)
                go = Less(top, limit)
            }>
        }""",
        most=np.int64(20),
        yes=True,
        w=np.float32([2, 1]),
        limit=np.float32(7),
    )
    apply, params = suture.to_jax(model)
    gradient = jax.jit(jax.grad(lambda params, x: apply(params, {"x": x})["y"].sum()))(params, jnp.ones(2))
    np.testing.assert_allclose(gradient["w"], [12, 3])  # three iterations: 3 w^2


def test_random_ops_follow_the_key():
    apply, params = suture.to_jax(parse("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"))
    keys = [jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)]
    first, same, other = (apply(params, {"x": normal(9)}, key=key)["y"] for key in keys)
    assert (first == same).all()
    assert (first != other).all()


def test_errors_name_their_cause():
    apply, params = suture.to_jax(CLASSIFIER)
    with pytest.raises(suture.SutureError, match="lacks 'w'"):
        apply({"table": params["table"]}, {"ids": IDS})
    with pytest.raises(suture.SutureError, match=r"parameter 'w': expected the shape \[4, 2\]"):
        apply({**params, "w": normal(4, 3)}, {"ids": IDS})
    apply, params = suture.to_jax(parse("g (float[3] x) => (int64[1, n] y) { y = NonZero(x) }"))
    assert apply(params, {"x": jnp.array([1.0, 0, 1])})["y"].tolist() == [[0, 2]]
    with pytest.raises(suture.SutureError, match=r"NonZero.*depends on data"):
        jax.jit(apply)(params, {"x": normal(3)})
    with pytest.raises(suture.SutureError, match="runs on the host"):
        suture.to_jax(parse("g (string[1] x) => (string[1] y) { y = StringConcat(x, x) }"))


def test_a_convolution_is_tuned_under_the_callers_jit_and_keeps_its_derivatives():
    text = "g (float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y) { h = Conv(x, w) y = Conv<pads = [1, 1, 1, 1]>(h, v) }"
    model, x = parse(text, w=normal(8, 8, 1, 1), v=normal(8, 8, 3, 3)), normal(2, 8, 6, 6)
    apply, params = suture.to_jax(model)
    value, tangent = jax.jit(lambda x: jax.jvp(lambda x: apply(params, {"x": x})["y"], (x,), (x,)))(x)
    for found in (value, tangent):  # it is linear
        np.testing.assert_allclose(found, run_onnxruntime(model, {"x": x})["y"], rtol=1e-4, atol=1e-3)
    if jax.default_backend() == "cpu":  # where a 1x1 convolution becomes a product
        assert "dot_general" in str(jax.make_jaxpr(apply)(params, {"x": x}))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ScatterElements(x, i, x)",
        "k = Gather(table, i) y = Cast<to=1>(k)",
        "d = Sub(i, five) q = Div(i, d) y = Cast<to=1>(q)",
    ],
)
def test_a_failure_that_cannot_be_raised_is_never_a_plausible_number(nodes):
    model = parse(
        f"g (float[2] x, int64[2] i) => (float[2] y, int64 n) {{ {nodes} n = ArgMax<keepdims=0>(y) }}",
        table=[3, 4],
        five=5,
    )
    apply, params = suture.to_jax(model)
    good, bad = ({"x": normal(2), "i": np.array(indices)} for indices in ([1, 0], [1, 5]))
    assert_same_outputs(jax.jit(apply)(params, good), dict(sorted(run_onnxruntime(model, good).items())))
    found = jax.jit(apply)(params, bad)
    assert np.isnan(found["y"]).all()
    assert found["n"].item() == np.iinfo(np.int64).min
    with pytest.raises(suture.SutureError):
        apply(params, bad)
