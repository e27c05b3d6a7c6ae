"""cuDNN's attention beside the op's definition. Without a GPU, XLA's attention stands in for cuDNN's."""

import dataclasses
import re

import jax
import numpy as np
import pytest

import suture
from benchmarks import graphs
from suture.graph import attention as op
from suture.lowering import Program, Target
from suture.lowering.compat import cudnn, internals
from suture.lowering.tracing.context import Trace, tracing
from suture.passes import Gradient, MixedPrecision, Pipeline
from suture.runtime.platforms import PLATFORMS
from tests.passes.rows.support import Packed, with_loss
from tests.support import normal, relative_error, run_onnxruntime

H100 = Target("gpu", "bfloat16", 9.0, has_cudnn=True)
BATCH, HEADS, LENGTH, SIZE = 3, 4, 24, 16
LENGTHS = np.array([24, 1, 9], np.int32)
SEGMENTS = np.sort(np.random.default_rng(0).integers(0, 3, (BATCH, LENGTH))).astype(np.int32)
SHOWN = (normal(BATCH, 1, LENGTH, LENGTH) > 0) & (np.arange(LENGTH) != 5)[:, None]  # one query sees nothing


def additive(low):
    return np.where(SHOWN, 0, low).astype(np.float32)


CASES = {
    "bare": ({}, {}),
    "groups": ({}, {"grouped": 1}),
    "causal": ({}, {"causal": 1, "grouped": 1}),
    "window": ({}, {"causal": 1, "window": 5}),
    "lengths": ({"lengths": LENGTHS}, {}),
    "causal with lengths": ({"lengths": LENGTHS}, {"causal": 1, "grouped": 1, "scale": 0.4}),
    "bins": ({"mask": (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None], "segments": SEGMENTS}, {"grouped": 1}),
    "guarded": ({"mask": additive(-np.inf)}, {"guard": "nan"}),
    "filled": ({"mask": additive(np.finfo(np.float32).min), "keep": SHOWN}, {}),
    "weak": ({"mask": additive(-3.0)}, {}),
    "causal with a mask": ({"mask": additive(-np.inf)}, {"causal": 1, "guard": "empty"}),
    "bias": ({"bias": normal(1, HEADS, LENGTH, LENGTH), "mask": additive(-np.inf)}, {"guard": "empty"}),
}


def attention_model(name):
    operands, attrs = CASES[name]
    groups = 2 if attrs.get("grouped") else HEADS
    feed = {x: normal(BATCH, n, LENGTH, SIZE, seed=ord(x)) for x, n in zip("qkv", (HEADS, groups, groups))} | operands
    network = graphs.Network(**{name: (value.dtype, value.shape) for name, value in feed.items()})
    for tensor in network.inputs:
        tensor.dims = tensor.shape
    y = op.attend(network.b, op.Operands(**dict(zip(feed, network.inputs))), op.Settings(**attrs))
    return network.finish(y, *feed["q"].shape), feed


def traced_for_cudnn(model, feed, target=H100):
    program = Program(model)

    def run(feed):
        with tracing(Trace(target)):
            return program.outputs(program.evaluate([], feed))

    return jax.jit(run)(feed)


@pytest.fixture(params=[pytest.param("cudnn", marks=pytest.mark.gpu), "stand-in"])
def calls(request, monkeypatch):
    def stand_in(q, k, v, table=None, *, scale, lengths=None, causal=False, window=None):
        tables = {"mask" if table is not None and table.dtype == bool else "bias": table}
        extras = {
            "is_causal": causal,
            "key_value_seq_lengths": lengths,
            "local_window_size": window and (window - 1, 0),
        }
        return jax.nn.dot_product_attention(q, k, v, **tables, scale=scale, **extras)

    def counted(*arguments, **settings):
        found.append(arguments[3])
        return attention(*arguments, **settings)

    found, attention = [], cudnn.attention if request.param == "cudnn" else stand_in
    monkeypatch.setattr(cudnn, "attention", counted)
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_values_and_gradients(name, calls):
    model, feed = attention_model(name)
    feed["logits_grad"], gradient = normal(*feed["q"].shape), Gradient(of="logits", wrt=["q", "k", "v"])
    expected = run_onnxruntime(Pipeline([gradient]).run(model), feed)
    found = traced_for_cudnn(Pipeline([MixedPrecision(), gradient]).run(model), feed)
    assert max(relative_error(found[output], value) for output, value in expected.items()) < 1.5e-2
    assert len(calls) == 2 and (calls[0] is None) == ("mask" not in feed)


def test_a_callers_jax_gets_the_gradient_of_a_bias(calls):
    model, feed = attention_model("bias")
    gradient = Pipeline([Gradient(of="logits", wrt=["bias"])]).run(model)
    expected = run_onnxruntime(gradient, feed | {"logits_grad": np.ones_like(feed["q"])})["bias_grad"]
    narrow, target = Pipeline([MixedPrecision()]).run(model), dataclasses.replace(H100, is_callers=True)
    with jax.enable_x64(True):
        found = jax.grad(lambda x: traced_for_cudnn(narrow, feed | {"bias": x}, target)["logits"].sum())(feed["bias"])
    assert relative_error(found, expected) < 3e-2 and not calls


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("operand", "kv")
def test_a_sequence_spoils_no_other_in_its_row(operand, value, calls):
    model, feed = attention_model("bins")
    expected = run_onnxruntime(model, feed)["logits"].swapaxes(1, 2)
    feed[operand][0, 0, 0, 0] = value
    found = np.asarray(traced_for_cudnn(Pipeline([MixedPrecision()]).run(model), feed)["logits"]).swapaxes(1, 2)
    is_own = (SEGMENTS[0, 0] == SEGMENTS) & (np.arange(BATCH) == 0)[:, None]
    assert relative_error(found[~is_own], expected[~is_own]) < 1.5e-2
    assert np.isfinite(value) or np.isnan(found[is_own]).all()
    assert calls


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "form"), [(64, "bins"), (260, "lengths")])
@pytest.mark.parametrize("name", ["roberta", "smollm2"])
def test_packed_models_keep_their_gradients(name, length, form):
    model, rng = getattr(graphs, name)(2, 100), np.random.default_rng(0)
    mask = (np.arange(length) < rng.integers(1, 32, (48, 1))).astype(np.int64)
    feed = {"input_ids": rng.integers(0, 100, mask.shape), "attention_mask": mask}
    feed["labels"] = rng.integers(0, 2, 48) if name == "roberta" else np.where(mask, feed["input_ids"], -100)
    model = with_loss(model)
    expected = run_onnxruntime(Pipeline([Gradient(of="loss", wrt=["words"])]).run(model), feed)
    packed = Packed(model, feed, H100, "simplify,mixed-precision", wrt=["words"])
    capacities = packed.planner.need(feed).roomy(0)
    assert form in packed.describe(capacities)
    assert relative_error(packed.run(feed, capacities)["words_grad"], expected["words_grad"]) < 5e-2


@pytest.mark.parametrize(("length", "mask_type", "has_table"), [(64, "NO_MASK", True), (260, "PADDING_CAUSAL", False)])
def test_a_padded_step_asks_cudnn_for_no_gradient_of_a_mask(length, mask_type, has_table, h100, monkeypatch):
    if not internals.has_cudnn():
        pytest.skip("needs jax-cuda13-plugin and nvidia-cudnn-cu13")
    monkeypatch.setitem(PLATFORMS, "gpu", dataclasses.replace(PLATFORMS["gpu"], packing_flops=0))
    mask = (np.arange(length) < np.random.default_rng(0).integers(1, 32, (48, 1))).astype(np.int64)
    options = {"loss": "cross_entropy", "labels": np.where(mask, 1, -100), "precision": "bfloat16"}
    report = suture.compile_for(graphs.smollm2(1, 100), "h100", {"input_ids": mask, "attention_mask": mask}, **options)
    (call,) = (line for line in report.hlo.splitlines() if re.search(r'custom_call_target="\S*fmha\w*Backward', line))
    assert (
        f'"mask_type":"{mask_type}"' in call.replace("\\", "").replace(" ", "") and ("ScaleBias" in call) == has_table
    )
    assert re.findall(r"bf16\[\d+,(\d+)", call.partition("custom-call(")[0]) == [
        "9",
        "3",
        "3",
    ]  # q, and grouped k and v
