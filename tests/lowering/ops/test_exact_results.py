"""Results that XLA's own choice of kernel gets wrong on some device. They are checked on the default one."""

import jax
import numpy as np
import pytest

import suture
from tests.lowering.ops.support import Fixed, integers, one_node, run
from tests.support import normal, parse, run_onnxruntime


def compiled(model, feed):
    return suture.compile(model).run(None, feed)


def jitted(model, feed):
    """Under a caller's `jit`, which has XLA's default options."""
    apply, params = suture.to_jax(model)
    return [np.asarray(value) for value in jax.jit(apply)(params, feed).values()]


either_way = pytest.mark.parametrize("execute", [compiled, jitted])


@either_way
@pytest.mark.parametrize("inner", [1, 3, 7, 16, 31, 32, 33, 64, 65, 100])
def test_int8_products(execute, inner):
    a, b = integers(5, inner, low=0, high=256, dtype=np.uint8), integers(inner, 4, low=-128, high=128, dtype=np.int8)
    (found,) = execute(*one_node("MatMulInteger", a, b, np.uint8(3), np.int8(-5)))
    np.testing.assert_array_equal(found, (a.astype(np.int32) - 3) @ (b.astype(np.int32) + 5), strict=True)


def test_short_int8_products_broadcast_their_batches():
    a, b = integers(2, 1, 5, 3, dtype=np.int8), integers(4, 3, 2, dtype=np.int8)
    np.testing.assert_array_equal(run("MatMulInteger", a, b), a.astype(np.int32) @ b.astype(np.int32), strict=True)


def test_an_int8_einsum_wraps_around():
    a, b = (integers(*shape, low=-128, high=128, dtype=np.int8) for shape in ((5, 7), (7, 4)))
    np.testing.assert_array_equal(run("Einsum", a, b, equation="ij,jk->ik"), a @ b, strict=True)


def near_ties(dtype):
    """Rows of values at and next to each half step, and each row's scale."""
    scales = (np.abs(normal(64, 1)) + 0.01).astype(dtype)
    middle = np.delete(np.arange(-100, 100.5, 0.5, dtype), 200) * scales  # the neighbours of zero are subnormal
    return np.concatenate([np.nextafter(middle, -np.inf), middle, np.nextafter(middle, np.inf)], 1), scales


@either_way
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quantize_linear_at_ties(execute, dtype):
    x, scales = near_ties(dtype)
    (found,) = execute(*one_node("QuantizeLinear", x, scales[:, 0], np.zeros(64, np.int8), axis=0))
    np.testing.assert_array_equal(found, np.round(x / scales).astype(np.int8), strict=True)


def test_dynamic_quantize_linear_at_ties():
    for row in near_ties(np.float32)[0][:8]:
        x = np.append(row, np.float32([1.275, -1.275]) * row[0])  # a step is then about the row's scale
        scale = (x.max() - x.min()) / np.float32(255)
        zero = np.round(-x.min() / scale)
        expected = np.clip(np.round(x / scale) + zero, 0, 255).astype(np.uint8), scale, zero.astype(np.uint8)
        for found, wanted in zip(run("DynamicQuantizeLinear", x, outputs=3), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)


@either_way
@pytest.mark.parametrize(
    "tail, rounded",
    [
        ("y = Floor(q)", np.floor),
        ("h = Add(q, s) y = Round(h)", None),
        ("h = Cast<to=6>(q) y = Cast<to=1>(h)", np.trunc),
    ],
)
def test_a_quotient_that_is_rounded(execute, tail, rounded):
    x, s = near_ties(np.float32)
    model = parse(f"g (float[64,1200] x, float[64,1] s) => (float[64,1200] y) {{ q = Div(x, s) {tail} }}")
    expected = rounded(x / s) if rounded else np.round(x / s + s)
    np.testing.assert_array_equal(execute(model, {"x": x, "s": s})[0], expected, strict=True)


def test_a_quotient_that_is_rounded_keeps_its_gradient():
    apply, params = suture.to_jax(
        parse("g (float[2] x, float[2] s) => (float[2] q, float[2] y) { q = Div(x, s) y = Floor(q) }")
    )
    slope = jax.jit(jax.grad(lambda x: apply(params, {"x": x, "s": np.float32([2, 4])})["q"].sum()))
    np.testing.assert_array_equal(slope(np.float32([1, 3])), np.float32([0.5, 0.25]), strict=True)


@pytest.mark.parametrize("shape, k, expected", [((0, 4), 2, (0, 2)), ((3, 0), 0, (3, 0)), ((3, 4), 0, (3, 0))])
def test_top_k_of_nothing(shape, k, expected):
    values, indices = run("TopK", normal(*shape), [k], outputs=2)
    assert (values.shape, values.dtype, indices.shape, indices.dtype) == (expected, np.float32, expected, np.int64)


def test_top_k_of_more_than_there_is():
    with pytest.raises(suture.SutureError, match=r"TopK.*size, 0; found 1"):
        run("TopK", normal(3, 0), Fixed([1], np.int64), outputs=2)


@either_way
@pytest.mark.parametrize("fill", [0, 1])
@pytest.mark.parametrize(
    "product, shape, weight",
    [
        ("MatMul(x, k)", (784, 64), (64, 32)),
        ("Gemm(x, k)", (784, 64), (64, 32)),
        ('Einsum<equation="ij,jk">(x, k)', (784, 64), (64, 32)),
        ("Conv(x, k)", (1, 64, 28, 28), (32, 64, 1, 1)),
        ("Conv<strides=[2,2]>(x, k)", (1, 64, 28, 28), (32, 64, 3, 3)),
    ],
)
def test_the_mean_of_a_product_with_one_repeated_value(execute, fill, product, shape, weight):
    text = f"""g (float{list(shape)} x) => (float y) {{
        k = ConstantOfShape<value = float[1] {{{fill}}}>(s) h = {product} y = ReduceMean<keepdims=0>(h) }}"""
    model, feed = parse(text, s=weight), {"x": np.abs(normal(*shape))}
    np.testing.assert_allclose(execute(model, feed)[0], run_onnxruntime(model, feed)["y"], 1e-4)


def test_a_callers_own_mean_of_a_product_with_weights_that_it_closes_over():
    model = parse("g (float[784,64] x) => (float[784,32] y) { y = MatMul(x, w) }", w=np.ones((64, 32), np.float32))
    (apply, params), x = suture.to_jax(model), np.abs(normal(784, 64))
    np.testing.assert_allclose(jax.jit(lambda x: apply(params, {"x": x})["y"].mean(0))(x), x.sum(1).mean(), 1e-4)


@either_way
@pytest.mark.parametrize(
    "nodes, expected",
    [
        ("y = ReduceMax(x, a)", np.inf),
        ("y = ReduceMin(x, a)", -np.inf),
        ("y = GlobalMaxPool(x)", np.inf),
        ("y = MaxPool<kernel_shape=[4096]>(x)", np.inf),
        ("h = Relu(x) y = ReduceSum(h, a)", np.inf),
        ("h = Min(x, z) y = ReduceSum(h, a)", -np.inf),
        ("h = Clip(x, z, u) y = ReduceSum(h, a)", 4095),
        ("h = HardSigmoid<alpha=1.0>(x) y = ReduceSum(h, a)", 4095),
    ],
)
def test_a_long_reduction_keeps_a_nan_in_its_own_row(execute, nodes, expected):
    x = np.ones((2, 1, 4096), np.float32)
    x[0, 0, 1], x[1, 0, :2] = np.nan, (np.inf, -np.inf)
    model = parse(f"g (float[2,1,4096] x) => (float[2,1,1] y) {{ {nodes} }}", a=[2], z=np.float32(0), u=np.float32(1))
    np.testing.assert_array_equal(execute(model, {"x": x})[0].ravel(), [np.nan, expected])
