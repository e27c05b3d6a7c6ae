import numpy as np
import onnx
import pytest

import suture
from suture.lowering import Target
from suture.passes import FuseAttention, Gradient, Pipeline
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device
from suture.runtime.dispatch.dispatcher import Dispatcher
from suture.runtime.dispatch.executor import Executor
from tests.support import assert_same_outputs, normal, op_types, parse, run_onnxruntime

SWAP = "kt = Transpose<perm=[0,1,3,2]>(k)"
PRODUCT = f"{SWAP} s = MatMul(q, kt)"
GUARD = "nan = IsNaN(raw) p = Where(nan, zero, raw)"
FORMS = {
    "bare": f"{PRODUCT} p = Softmax(s)",
    "eager": f"{PRODUCT} t = Div(s, scale) u = Add(t, bias) p = Softmax(u)",
    "sdpa-torchscript": f"""{SWAP} qs = Mul(q, scale) ks = Mul(kt, scale) s = MatMul(qs, ks)
        m = Where(keep, zero, minus_inf) u = Add(s, m) raw = Softmax(u) {GUARD}""",
    "sdpa-dynamo": f"""flat = Reshape(k, flat_shape) swapped = Transpose<perm=[0,2,1]>(flat)
        kt = Reshape(swapped, swapped_shape) qs = Mul(q, scale) ks = Mul(kt, scale) s = MatMul(qs, ks)
        m = Where(keep, zero, lowest) u = Add(s, m) raw = Softmax(u) {GUARD}""",
    "gpt2": f"{PRODUCT} t = Mul(scale, s) w = Where(keep, t, lowest) u = Add(bias, w) p = Softmax(u)",
    "masked-fill": f"{PRODUCT} hide = Not(keep) t = Add(s, bias) u = Where(hide, lowest, t) p = Softmax(u)",
    "cleared": f"""{PRODUCT} hide = Not(keep) u = Where(hide, lowest, s) raw = Softmax(u) p = Where(hide, zero, raw)""",
    "clamped": f"{PRODUCT} m = Where(keep, zero, minus_inf) t = Add(s, m) u = Max(t, lowest) p = Softmax(u)",
    "capped": f"""{PRODUCT} two = Constant<value_float=2.0>() t = Div(s, two) h = Tanh(t) c = Mul(h, two)
        u = Add(c, bias) p = Softmax(u)""",
    "masked bias": f"{PRODUCT} own = Mul(bias, scale) m = Where(keep, own, lowest) u = Add(s, m) p = Softmax(u)",
    "flat": """qf = Reshape(q, flat_queries) kf = Reshape(k, flat_shape) kt = Transpose<perm=[0,2,1]>(kf)
        s = MatMul(qf, kt) t = Reshape(s, table) u = Where(keep, t, lowest) p = Softmax(u)""",
    "upcast": f"{PRODUCT} u = Cast<to=11>(s) raw = Softmax<axis=3>(u) c = Cast<to=1>(raw) p = Dropout(c)",
}
NOT_ATTENTION = {
    "other axis": f"{PRODUCT} p = Softmax<axis=2>(s)",
    "weak fill": f"{PRODUCT} u = Where(keep, s, zero) p = Softmax(u)",
    "scaled mask": f"{PRODUCT} t = Add(s, bias) u = Mul(t, scale) p = Softmax(u)",
    "other guard": f"{PRODUCT} raw = Softmax(s) nan = IsNaN(raw) p = Where(nan, scale, raw)",
    "dropout": f"{PRODUCT} raw = Softmax(s) p = Dropout(raw, scale, on)",
    "weights read twice": f"{PRODUCT} raw = Softmax(s) p = Mul(raw, raw)",
    "another mask afterwards": f"{PRODUCT} raw = Softmax(s) p = Where(keep, raw, zero)",
    "fewer keys' heads": "m = ReduceMean(k, one) kt = Transpose<perm=[0,1,3,2]>(m) s = MatMul(q, kt) p = Softmax(s)",
}


def attention_model(body):
    floats = {"zero": 0, "scale": 0.6, "minus_inf": -np.inf, "lowest": np.finfo(np.float32).min}
    return parse(
        f"""g (float[2,3,4,8] q, float[2,3,6,8] k, float[2,3,6,8] v, float[1,3,4,6] bias, bool[2,1,4,6] keep)
            => (float[2,3,4,8] y) {{ {body} y = MatMul(p, v) }}""",
        **{name: np.float32(value) for name, value in floats.items()},
        flat_shape=[6, 6, 8],
        swapped_shape=[2, 3, 8, 6],
        flat_queries=[6, 4, 8],
        table=[2, 3, 4, 6],
        on=True,
        one=[1],
    )


def batch(has_empty_row):
    keep = normal(2, 1, 4, 6) > 0
    keep[..., 0] = True
    keep[0, 0, 1] = not has_empty_row
    arrays = {"q": (2, 3, 4, 8), "k": (2, 3, 6, 8), "v": (2, 3, 6, 8), "bias": (1, 3, 4, 6)}
    return {**{name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(arrays.items())}, "keep": keep}


@pytest.mark.parametrize("form", FORMS)
def test_exported_forms_become_one_kernel_with_the_same_results(form):
    model, feed = attention_model(FORMS[form]), batch(has_empty_row=True)
    fused = Pipeline([FuseAttention()]).run(model)
    assert op_types(fused).count("FusedAttention") == 1
    assert not {"MatMul", "Softmax", "IsNaN", "Transpose"} & set(op_types(fused))
    expected = run_onnxruntime(model, feed)
    assert_same_outputs(suture.compile(fused)(feed), expected, atol=1e-5)
    assert_same_outputs(run_onnxruntime(fused, feed), expected, atol=1e-5)


@pytest.mark.parametrize("form", ["eager", "sdpa-dynamo", "gpt2", "masked-fill", "cleared", "capped", "masked bias"])
def test_gradients_equal_those_of_the_small_ops(form):
    model, feed = attention_model(FORMS[form]), {**batch(has_empty_row=True), "y_grad": normal(2, 3, 4, 8, seed=9)}
    gradient = Gradient(of="y", wrt=["q", "k", "v", *(name for name in ("bias", "scale") if name in FORMS[form])])
    expected = run_onnxruntime(Pipeline([gradient]).run(model), feed)
    fused = Pipeline([FuseAttention(), gradient]).run(model)
    assert "Softmax" not in op_types(fused)
    assert op_types(fused).count("FusedAttentionGrad") == ("bias" not in FORMS[form])
    onnx.checker.check_model(fused.to_proto(), full_check=True)
    assert_same_outputs(suture.compile(fused)(feed), expected, 1e-4, 1e-5)
    assert_same_outputs(run_onnxruntime(fused, feed), expected, 1e-4, 1e-5)


def test_a_guarded_row_has_no_gradient():
    fused = Pipeline([FuseAttention(), Gradient(of="y", wrt=["q", "k", "v"])])
    session = suture.compile(fused.run(attention_model(FORMS["sdpa-torchscript"])))
    found = session({**batch(has_empty_row=True), "y_grad": normal(2, 3, 4, 8)})
    assert all(np.isfinite(value).all() for value in found.values())
    assert not np.asarray(found["q_grad"])[0, :, 1].any()


@pytest.mark.parametrize("form", NOT_ATTENTION)
def test_what_only_looks_like_attention_is_left(form):
    assert "Softmax" in op_types(Pipeline([FuseAttention()]).run(attention_model(NOT_ATTENTION[form])))


def test_a_kernel_that_version_0_1_stored_keeps_its_meaning():
    model = parse(
        """g (float[2,3,4,8] q, float[2,3,6,8] k, float[2,3,6,8] v) => (float[2,3,4,8] y) {
            y = suture.FusedAttention<guarded=0>(q, k, v, scale)
        }
        <domain: "suture", opset_import: ["": 21]>
        FusedAttention <guarded> (q, k, v, scale) => (y) {
            qs = Mul(q, scale) kt = Transpose<perm=[0,1,3,2]>(k) s = MatMul(qs, kt) p = Softmax(s) y = MatMul(p, v)
        }""",
        imports=', "suture": 1',
        scale=np.float32(0.6),
    )
    feed = {name: value for name, value in batch(has_empty_row=False).items() if name in ("q", "k", "v")}
    assert_same_outputs(suture.compile(model)(feed), run_onnxruntime(model, feed), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(("name", "layers"), [("minilm", 6), ("distilgpt2", 6)])
def test_every_attention_of_a_real_export_is_fused(name, layers, exporter):
    models = pytest.importorskip("benchmarks.models")
    path = models.export(name, exporter, pretrained=True)
    feed = models.ARCHITECTURES[name].inputs(np.random.default_rng(0), 2, 16)
    feed["attention_mask"][1, 9:] = 0
    model = Pipeline("simplify").run(path)
    executor = Executor(Compiler(choose_device("cpu"), Target("gpu")))
    call = Dispatcher(model, executor).call(feed)
    assert [node.kind for node in call.program.model.graph.nodes].count("suture.FusedAttention") == layers
    found = executor.run(call, executor.hold({name: tensor.weight for name, tensor in model.initializers.items()}))
    assert_same_outputs(found, run_onnxruntime(path, feed), 1e-3, 1e-3)
