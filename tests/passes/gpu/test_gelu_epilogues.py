"""Gelu inside a product, and the gradient of a small table as one. The CPU runs them here, unless there is a GPU."""

import numpy as np
import pytest

import suture
from suture.graph.traits import IN_EPILOGUE
from suture.passes import MixedPrecision, Pipeline
from suture.passes.gpu.gelu_epilogues import GeluEpilogues
from tests.support import normal, parse, relative_error, run_onnxruntime

FORMS = {
    "op": "y = Gelu(h)",
    "erf": "a = Div(h, root) e = Erf(a) s = Add(e, one) m = Mul(h, s) y = Mul(m, half)",
    "tanh": """c = Pow(h, three) d = Mul(c, small) u = Add(h, d) v = Mul(u, slope) e = Tanh(v) s = Add(e, one)
        m = Mul(h, half) y = Mul(m, s)""",
}
NUMBERS = {"root": 2**0.5, "one": 1, "half": 0.5, "three": 3, "small": 0.044715, "slope": (2 / np.pi) ** 0.5}
IDS = np.random.default_rng(0).integers(-24, 24, (4, 128))


def network(form, length=128, stores_numbers=False):
    stored = {name: np.float32(value) for name, value in NUMBERS.items()} if stores_numbers else {}
    nodes = (f"{name} = Constant<value_float = {value:.8f}>()" for name, value in NUMBERS.items() if name not in stored)
    text = f"""g (int64[4, {length}] ids) => (float[4, {length}, 8] logits) {{
        {" ".join(nodes)}
        x = Gather(table, ids) p = MatMul(x, up) h = Add(p, bias) {FORMS[form]} logits = MatMul(y, down)
    }}"""
    weights = {"table": normal(24, 32), "up": normal(32, 320) / 4, "bias": normal(320), "down": normal(320, 8) / 16}
    return parse(text, **weights, **stored)


def marked(model, dtype="bfloat16"):
    graph = Pipeline([MixedPrecision(dtype), GeluEpilogues()]).run(model).graph
    return [node.op for node in graph.nodes if IN_EPILOGUE in node.metadata]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_found_for_many_rows_in_bfloat16(form):
    assert marked(network(form)) == ["Gelu"]
    assert marked(network(form), "float16") == marked(network(form, length=16)) == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_values_and_gradients_stay_within_bfloat16s_rounding(form):
    model, feed, labels = network(form), {"ids": IDS}, IDS % 8
    found = suture.compile(model, precision="bfloat16")(feed)["logits"]
    assert relative_error(found, run_onnxruntime(model, feed)["logits"]) < 1e-2
    wide, narrow = (suture.Trainer(model, precision=p).compute_gradients(feed, labels) for p in ("float32", "bfloat16"))
    assert max(relative_error(narrow[name], wide[name]) for name in wide) < 2e-2


@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize("loss", [{}, {"loss": "cross_entropy"}], ids=["inference", "step"])
def test_xla_folds_it_into_the_product_and_scatters_nothing(loss):
    hlo = suture.compile_for(network("erf"), "h100", {"ids": IDS.shape}, precision="bfloat16", **loss).hlo
    assert '"epilogue":"BIAS_GELU' in hlo and " scatter(" not in hlo


@pytest.mark.usefixtures("h100")
def test_numbers_that_a_swap_could_change_are_left_to_the_graph():
    hlo = suture.compile_for(network("erf", stores_numbers=True), "h100", {"ids": IDS.shape}, precision="bfloat16").hlo
    assert "GELU" not in hlo and " erf(" in hlo
