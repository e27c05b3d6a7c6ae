import concurrent.futures
import gc
import math
import threading

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import suture
from suture.lowering import Program, Target
from suture.lowering.specialize.static import specialize
from suture.lowering.tracing.context import Trace, tracing
from suture.passes import Pipeline
from suture.passes.cpu import pack_products
from suture.runtime.compile import disk_cache
from suture.runtime.platforms import PLATFORMS
from suture.runtime.weights.prepared import prepare
from tests.passes.cpu.processors import FLAGS, as_on, integers, needs_kernels, plainly, run
from tests.support import normal, parse, relative_error, run_onnxruntime

pytestmark = needs_kernels
MICROSOFT = ', "com.microsoft": 1'


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def linear(w, bias):
    return parse("g (float[m, k] x) => (float[m, n] y) { p = MatMul(x, w) y = Add(p, bias) }", w=w, bias=bias)


@pytest.mark.parametrize("processor", ["avx2", "avx512"])
@settings(max_examples=4)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(8, 150))
@example(413, 530, 531)
def test_float32_agrees_with_float64(processor, rows, depth, columns):
    x, w, bias = normal(rows, depth), normal(depth, columns, seed=1), normal(columns)
    assert relative_error(run(linear(w, bias), {"x": x}, processor), x.astype(float) @ w + bias) < 4e-7


@pytest.mark.parametrize("processor", ["avx2", "avx512-bf16", "amx"])
@settings(max_examples=3)
@given(st.integers(1, 70), st.integers(1, 100), st.integers(8, 70))
@example(203, 531, 290)
def test_bfloat16_rounds_only_the_operands(processor, rows, depth, columns):
    x, w, bias = normal(rows, depth), normal(depth, columns, seed=1), normal(columns)
    expected = (x if processor == "avx2" else rounded(x)).astype(float) @ rounded(w) + bias
    expected = x @ w + bias if processor == "avx2" and rows > 64 else expected
    assert relative_error(run(linear(w, bias), {"x": x}, processor, precision="bfloat16"), expected) < 1e-6


@pytest.mark.parametrize("processor", ["avx512-bf16", "amx"])
def test_a_result_that_is_only_multiplied_is_stored_in_16_bits(processor):
    x, v, w = normal(5, 20), normal(20, 37), normal(37, 9)
    model = parse("g (float[5, 20] x) => (float[5, 9] y) { p = MatMul(x, v) r = Relu(p) y = MatMul(r, w) }", v=v, w=w)
    expected = rounded(np.maximum(rounded(x) @ rounded(v), 0)) @ rounded(w)
    assert relative_error(run(model, {"x": x}, processor, 2, precision="bfloat16"), expected) < 1e-6


@pytest.mark.parametrize(
    ("processor", "left", "right"), [("avx2", "int8", "uint8"), *((name, "uint8", "int8") for name in FLAGS)]
)
@settings(max_examples=2)
@given(st.integers(1, 70), st.integers(1, 100), st.integers(1, 70), st.booleans())
@example(37, 1101, 275, True)
def test_integer_products_are_exact(processor, left, right, rows, depth, columns, by_column):
    x, w = integers(left, rows, depth), integers(right, depth, columns, seed=1)
    zero, zeros = integers(left, seed=2), integers(right, *[columns] * by_column, seed=3)
    text = f"g ({left}[m, k] x, {left} zero) => (int32[m, n] y) {{ y = MatMulInteger(x, w, zero, zeros) }}"
    found = run(parse(text, w=w, zeros=zeros), {"x": x, "zero": zero}, processor)
    np.testing.assert_array_equal(found, (x.astype(int) - zero) @ (w.astype(int) - zeros))


def n_bits(depth, columns, bits=4, block=32, zeros=None, accuracy=0):
    blocks = -(-depth // block)
    tables = {"s": normal(columns, blocks)}
    if zeros:
        tables["z"] = integers("uint8", columns, -(-blocks * bits // 8)) if zeros == "packed" else tables["s"] + 7
    return parse(
        f"""g (float[1, m, {depth}] x) => (float[1, m, {columns}] y) {{
            y = com.microsoft.MatMulNBits<
                K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={accuracy}
            >(x, w, {", ".join(tables)})
        }}""",
        imports=MICROSOFT,
        w=integers("uint8", columns, blocks, block * bits // 8),
        **tables,
    )


@pytest.mark.parametrize(
    ("processor", "bits", "block", "zeros"),
    [
        ("avx2", 4, 32, None),
        ("avx2", 4, 256, "packed"),
        ("avx2", 8, 16, "packed"),
        ("avx2", 2, 128, None),
        ("avx512", 4, 16, "float"),
    ],
)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 300, 70), (9, 512, 64)])
def test_codes_agree_with_onnxruntime(processor, bits, block, zeros, rows, depth, columns):
    model, feed = n_bits(depth, columns, bits, block, zeros), {"x": normal(1, rows, depth)}
    assert relative_error(run(model, feed, processor), run_onnxruntime(model, feed)["y"]) < 3e-6
    assert "BitShift" not in run.kinds


@pytest.mark.parametrize(("processor", "bits", "block", "zeros"), [("avx2", 4, 32, None), ("avx512", 8, 128, "packed")])
def test_a_file_that_allows_8_bits_gets_16(processor, bits, block, zeros):
    x = normal(1, 11, 300) * np.float32([1, 1e-20, 1e20, 0, *[1] * 7])[:, None]
    x[0, 4, 7], x[0, 5, 299] = np.nan, np.inf
    found = run(n_bits(300, 70, bits, block, zeros, accuracy=4), {"x": x}, processor)[0]
    expected = run_onnxruntime(n_bits(300, 70, bits, block, zeros), {"x": x})["y"][0]
    errors = [relative_error(found[row], expected[row]) for row in (0, 1, 2, 6, 9, 10)]
    assert 2e-6 < min(errors) < max(errors) < 5e-5 and not found[3].any() and np.isnan(found[4:6]).all()


@pytest.mark.parametrize("rows", [2, 25])
@pytest.mark.parametrize("depth", [3, 36, 301])
def test_weights_that_are_exact_in_bfloat16_lose_nothing_and_swap_with_others(rows, depth, monkeypatch):
    monkeypatch.setattr(pack_products, "MIN_HALVED_SIZE", 0)
    x, w, bias = normal(rows, depth), normal(depth, 40), normal(40)
    with as_on("avx2"):
        session = suture.compile(linear(w, bias), device="cpu")
        for values in (rounded(w), np.concatenate([rounded(w[:-1]), w[-1:]])):
            session.update_initializers({"w": values})
            assert relative_error(session({"x": x})["y"], x.astype(float) @ values + bias) < 4e-7
    assert session.compile_count == 1


@pytest.mark.parametrize(
    ("dtype", "shape", "tables", "attributes", "has_zeros", "transposes"),
    [
        ("int4", (70, 40), (3, 40), "axis=0, block_size=32", False, 0),
        ("uint4", (40, 70), (40, 3), "axis=1, block_size=32", True, 1),
        ("int8", (70, 40), (40,), "axis=1", True, 0),
        ("uint8", (40, 70), (), "axis=0", False, 1),
    ],
)
def test_dequantized_weights(dtype, shape, tables, attributes, has_zeros, transposes):
    dtype = getattr(ml_dtypes, dtype, dtype)
    text = f"""g (float[3, 70] x) => (float[3, 40] y) {{
        w = DequantizeLinear<{attributes}>(codes, scales{", zeros" * has_zeros})
        y = Gemm<transB={transposes}, alpha=0.5, beta=2.0>(x, w, bias)
    }}"""
    zeros = {"zeros": integers(dtype, *tables, seed=1)} if has_zeros else {}
    model = parse(text, codes=integers(dtype, *shape), scales=normal(*tables), bias=normal(40), **zeros)
    feed = {"x": normal(3, 70)}
    assert relative_error(run(model, feed), plainly(model, feed)) < 1e-6


def test_scales_along_the_depth_are_left_to_xla():
    text = "g (float[3, 32] x) => (float[3, 32] y) { w = DequantizeLinear<axis=0>(codes, s) y = MatMul(x, w) }"
    model, feed = parse(text, codes=integers("int8", 32, 32), s=normal(32)), {"x": normal(3, 32)}
    assert relative_error(run(model, feed, products=0), plainly(model, feed)) < 1e-6


@pytest.mark.parametrize("processor", ["avx2", "amx"])
@pytest.mark.parametrize(
    ("layer", "shape", "x", "axis"),
    [
        ("MatMul", (20, 24), (2, 5, 20), 1),
        ("Conv<pads=[1, 1, 1, 1]>", (24, 5, 3, 3), (2, 5, 6, 7), 0),
        ("Conv<strides=[2, 2]>", (24, 5, 1, 1), (2, 5, 6, 7), 0),
    ],
)
def test_qdq_layers_multiply_integers(processor, layer, shape, x, axis):
    text = f"""g (float{list(x)} x) => (float{["a", "b", "c", "d"][: len(x)]} y) {{
        q = QuantizeLinear(x, scale, zero) d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis={axis}>(codes, scales) y = {layer}(d, w)
    }}""".replace("'", "")
    model = parse(text, scale=np.float32(0.02), zero=np.uint8(120), codes=integers("int8", *shape), scales=normal(24))
    assert relative_error(run(model, {"x": normal(*x)}, processor), plainly(model, {"x": normal(*x)})) < 1e-6
    assert "DequantizeLinear" not in run.kinds


@settings(max_examples=8)
@given(st.data(), st.integers(1, 2), st.sampled_from([1, 3, 11, 64]))
def test_convolutions_agree_with_onnxruntime(data, rank, channels):
    def draw(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, dilations, x = draw(1, 4), draw(1, 2), normal(2, channels, *draw(7, 12))
    axes = ", ".join("abcd"[: x.ndim])
    text = f"""g (float{list(x.shape)} x) => (float[{axes}] y) {{
        c = Conv<strides={draw(1, 3)}, dilations={dilations}, pads={draw(0, 5, 2 * rank)}>(x, w, bias) y = Relu(c)
    }}"""
    model = parse(text, w=normal(19, channels, *kernel), bias=normal(19))
    assert relative_error(run(model, {"x": x}), run_onnxruntime(model, {"x": x})["y"]) < 1e-6


@pytest.mark.parametrize("processor", ["avx2", "avx512"])
@pytest.mark.parametrize(("shape", "pads"), [((3, 52, 9, 14), [1, 0, 1, 2]), ((1, 64, 23, 17), [1, 1, 1, 1])])
def test_winograd_with_odd_sizes_and_a_residual(processor, shape, pads):
    result = [shape[0], 70, *shape[2:]]
    text = f"""g (float{list(shape)} x, float{result} skip) => (float{result} y) {{
        c = Conv<pads={pads}>(x, w, bias) s = Add(c, skip) y = Relu(s)
    }}"""
    model, feed = (
        parse(text, w=normal(70, shape[1], 3, 3), bias=normal(70)),
        {"x": normal(*shape), "skip": normal(*result)},
    )
    assert relative_error(run(model, feed, processor), run_onnxruntime(model, feed)["y"]) < 1e-6
    assert "Relu" not in run.kinds


@pytest.mark.parametrize(
    "ops",
    [
        "y = Erf(p)",
        "y = Tanh(p)",
        "y = Sigmoid(p)",
        "y = Gelu(p)",
        'y = Gelu<approximate="tanh">(p)',
        "a = HardSwish(p) b = HardSigmoid<alpha=0.3>(p) c = LeakyRelu<alpha=0.1>(p) d = Sub(a, b) y = Add(d, c)",
        "a = Clip(p, , one) b = Relu(a) y = Div(b, one)",
    ],
)
def test_epilogues_agree_with_onnxruntime_from_tiny_to_huge(ops):
    column = np.float32([*np.geomspace(1e-20, 1e4, 500), *np.linspace(0, 10, 500)])
    x = np.float32([*column, *-column, np.nan])[:, None]
    text = f"g (float[m, 1] x) => (float[m, 9] y) {{ p = MatMul(x, w) {ops} }}"
    model = parse(text, w=np.ones((1, 9), np.float32), one=np.float32(1.5))
    found = run(model, {"x": x})
    assert set(run.kinds) <= {"PackedProduct", "Constant"} and np.isnan(found[-1]).all()
    np.testing.assert_allclose(found[:-1], plainly(model, {"x": x})[:-1], 1e-6, 5e-7)
    if ops == "y = Erf(p)":
        np.testing.assert_allclose(found[:-1, 0], [math.erf(each) for each in x[:-1, 0]], 5e-7)


GATED = """g (float[m, 24] x) => (float[m, 24] y) {
    gate = MatMul(x, u) s = Sigmoid(gate) silu = Mul(gate, s) up = MatMul(x, v) both = Mul(silu, up)
    down = MatMul(both, w) shared = Add(down, bias) soft = Softmax(shared) sum = Add(shared, soft) y = Add(sum, x)
}"""


def gated(**changed):
    return parse(
        GATED, **{"u": normal(24, 40), "v": normal(24, 40, seed=1), "w": normal(40, 24), "bias": normal(24)} | changed
    )


def test_a_result_that_is_needed_elsewhere_ends_the_epilogue():
    feed = {"x": normal(5, 24)}
    assert relative_error(run(gated(), feed, products=3), run_onnxruntime(gated(), feed)["y"]) < 1e-6
    assert run.kinds[3:] == ["Softmax", "Add", "Add"]


def test_a_swap_packs_again_and_compiles_nothing():
    feed = {"x": normal(5, 24)}
    with as_on("avx2"):
        session = suture.compile(gated(), device="cpu")
        session(feed)
        session.update_initializers({"v": -normal(24, 40)})
        assert relative_error(session(feed)["y"], run_onnxruntime(gated(v=-normal(24, 40)), feed)["y"]) < 1e-6
    assert session.compile_count == 1


def test_threads_share_a_session():
    w, bias = normal(300, 500), normal(500)
    batches = [normal(50, 300, seed=seed) for seed in range(12)] * 3
    with as_on("avx2"), concurrent.futures.ThreadPoolExecutor(12) as pool:
        session = suture.compile(linear(w, bias), device="cpu")
        found = list(pool.map(lambda x: session.run(None, {"x": x})[0], batches))
    assert max(relative_error(y, x @ w + bias) for x, y in zip(batches, found)) < 1e-6
    np.testing.assert_array_equal(found[:12], found[-12:])


def test_a_thread_with_a_small_stack_and_an_executable_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("SUTURE_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "MIN_COMPILE_SECONDS", 0)
    x, w, bias = normal(50, 300), normal(300, 500), normal(500)
    suture.compile(linear(w, bias), device="cpu")({"x": x})
    gc.collect()
    (session := suture.compile(linear(w, bias), device="cpu"))({"x": x})
    usual = threading.stack_size(256 << 10)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = pool.submit(session.run, None, {"x": x})
        threading.stack_size(usual)
    assert relative_error(found.result()[0], x @ w + bias) < 1e-6 and len(list(tmp_path.iterdir())) == 1


DYNAMIC = """g (float[m, 24] x) => (float[m, 24] y) {
    q, scale, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero) wide = Cast<to=1>(sums)
    y = Mul(wide, scale)
}"""


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("model", [gated(), parse(DYNAMIC, w=integers("int8", 24, 24) // 2)], ids=["float", "integer"])
def test_several_calls_can_be_traced_as_one(model, rows):
    calls, source = normal(3, rows, 24), suture.load(model)
    arrays = {name: tensor.values for name, tensor in source.initializers.items()}
    with as_on("avx2"), jax.default_device(jax.devices("cpu")[0]), tracing(Trace(Target())):
        static = specialize(Program(source), Target(), {"x": calls[0]}).model
        tuned = Pipeline(PLATFORMS["cpu"].tuning("float32", holds_weights=True, trains=False)).run(static)
        program = Program(tuned, static.initializers)
        weights = [prepare(np, t.weight.form if t in program.prepared else t.name, arrays) for t in program.weights]
        found = jax.jit(jax.vmap(lambda x: program.outputs(program.evaluate(weights, {"x": x}))["y"]))(calls)
    assert program.prepared
    assert relative_error(found, [run_onnxruntime(model, {"x": x})["y"] for x in calls]) < 1e-6


def test_without_the_instructions_bfloat16_rounds_nothing_where_it_would_gain_nothing():
    text = """g (float[300, 40] x) => (float[1, 9] y) {
        p = MatMul(x, v) rows = Constant<value_ints=[0]>() mean = ReduceMean(p, rows) y = MatMul(mean, w)
    }"""
    model, feed = parse(text, v=normal(40, 40), w=normal(40, 9)), {"x": normal(300, 40)}
    assert relative_error(run(model, feed, products=2, precision="bfloat16"), run_onnxruntime(model, feed)["y"]) < 1e-6


@pytest.mark.parametrize(("rows", "is_alone"), [(2, True), (64, False)])
def test_a_short_call_wakes_no_second_thread(rows, is_alone):
    w, bias, feed = normal(256, 300), normal(300), {"x": normal(rows, 256)}
    session = suture.compile(linear(w, bias), device="cpu")
    assert relative_error(session(feed)["y"], feed["x"] @ w + bias) < 1e-6
    (product,) = session._binding.current[0].call(feed).program.model.graph.nodes
    assert ("alone" in product.attrs) == is_alone
