"""Quantized files train. onnxruntime's quantizers make them, and onnxruntime runs what is exported."""

import re

import numpy as np
import onnx
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic

import suture
from suture import passes
from suture.passes.quantized.masters import Masters
from suture.runtime.training.checkpoint import CheckpointError
from tests.graph.normalize.cases import codes, one_node
from tests.quantizers import FORMS, batch, float_model, quantized, run_exactly, through_files
from tests.stored import FOLDER
from tests.support import normal, parse, relative_error

QUICK = ("4 bits with zero points", "qdq per channel")


def forms(*quick):
    return [pytest.param(form, marks=[] if form in quick else [pytest.mark.slow]) for form in FORMS]


def arrays(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def outline(model):
    nodes = [(node.op_type, node.input, node.output, node.attribute) for node in model.graph.node]
    return nodes, {name: (array.dtype, array.shape) for name, array in arrays(model).items()}, model.opset_import


def exported(trainer, folder):
    trainer.export(folder / "tuned.onnx")
    return onnx.load(folder / "tuned.onnx")


def assert_runs_as_predicted(trainer, model, feed):
    found, expected = np.asarray(trainer.predict(feed)["y"]), run_exactly(model, feed)
    assert np.mean(~np.isclose(found, expected, rtol=1e-4, atol=1e-5)) < 0.03  # a tie may round the other way


@pytest.mark.parametrize("form", FORMS)
def test_the_masters_start_at_the_original_and_round_to_the_file(form):
    name, model = quantized(form)
    source, floats = suture.load(model), arrays(float_model(name))
    masters = Masters(source, suture.load(float_model(name)))
    stored = masters.stored({key: tensor.values for key, tensor in masters.parameters.items()})
    for key, value in stored.items():
        np.testing.assert_array_equal(value, arrays(model)[key], strict=True)
    if form != "qdq float weights":
        for weight, master in masters.weights.items():
            original = floats[master.name[:2]]
            original = original if original.shape == master.shape else original.T
            assert relative_error(master.values, original) <= relative_error(weight.real(), original) / 2 + 1e-7
        assert {"w1", "w2"} <= {master.name[:2] for master in masters.weights.values()}


@pytest.mark.parametrize("form", forms(*QUICK))
@pytest.mark.slow
def test_a_teacher_wins_accuracy_back_in_a_file_of_the_same_form(form, tmp_path):
    name, model = quantized(form)
    trainer, held_out = suture.Trainer(model, teacher=float_model(name)), batch(name, 1000, 512)
    for step in range(200):
        trainer.step(batch(name, step))
    tuned, expected = exported(trainer, tmp_path), run_exactly(float_model(name), held_out)
    assert outline(tuned) == outline(model)
    assert abs(tuned.ByteSize() - model.ByteSize()) < 64
    before, after = (np.mean((run_exactly(each, held_out) - expected) ** 2) for each in (model, tuned))
    assert after < 0.9 * before
    assert_runs_as_predicted(trainer, tuned, held_out)


@pytest.mark.parametrize("form", forms("dynamic"))
def test_labels_and_an_ordinary_optimizer_train_the_codes(form, tmp_path):
    name, model = quantized(form)
    feed = batch(name)
    labels = np.random.default_rng(0).integers(0, 8, 20)[feed["x"]] if name == "table" else np.arange(32) % 8
    trainer = suture.Trainer(model, optimizer=optax.adam(3e-3))
    losses = [float(trainer.step(feed, labels)) for _ in range(60)]
    tuned = exported(trainer, tmp_path)
    assert losses[-1] < 0.9 * losses[0]
    assert outline(tuned) == outline(model)
    assert_runs_as_predicted(trainer, tuned, feed)
    before, after = arrays(model), arrays(tuned)
    weights = [key for key in before if key[0] == "w" and before[key].ndim > 1 and not re.search("scale|zero", key)]
    assert len(weights) >= 2
    assert all((before[key] != after[key]).any() for key in weights)
    assert all((before[key] * after[key] > 0).all() for key in before if "scale" in key)

    trainer.save_parameters(saved := tmp_path / "parameters.safetensors")
    expected = trainer.predict(feed)["y"]
    assert relative_error(suture.compile(model, initializers=saved)(feed)["y"], expected) < 2e-3
    trainer.step(feed, labels)
    trainer.set_parameters(saved)
    assert relative_error(trainer.predict(feed)["y"], expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("form", [form for form in FORMS if form not in ("2 bits", "qdq float weights")])
def test_each_weights_gradient_is_near_the_float_files(form):
    name, model = quantized(form)
    feed, labels = batch(name, size=256), np.zeros(256, int)
    found, expected = (suture.Trainer(each).compute_gradients(feed, labels) for each in (model, float_model(name)))
    for key, gradient in expected.items():
        (own,) = (value for other, value in found.items() if other.startswith(key) and "." not in other)
        own = own if own.shape == gradient.shape else own.T
        assert relative_error(own, gradient) < 0.45, key  # a cosine of 0.9


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_adapters_train_on_every_form(form, tmp_path):
    name, model = quantized(form)
    feed = batch(name)
    labels = (feed["x"].reshape(32, -1)[:, 0] > feed["x"].mean()).astype(int)
    trainer = suture.Trainer(model, optimizer=optax.adam(3e-2), lora=passes.LoRA("down", rank=2))
    losses = [float(trainer.step(feed, labels)) for _ in range(30)]
    assert list(trainer.parameters) == ["down.lora_A.weight", "down.lora_B.weight"]
    assert losses[-1] < 0.8 * losses[0]
    assert_runs_as_predicted(trainer, exported(trainer, tmp_path), feed)


@pytest.mark.parametrize("form", [QUICK[0], pytest.param("operators per channel", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_run_resumes_to_the_bit(form, tmp_path):
    name, model = quantized(form)
    whole, resumed = (suture.Trainer(model, teacher=float_model(name)) for _ in range(2))
    for step in range(40):
        whole.step(batch(name, step))
        if step == 19:
            whole.save_checkpoint(tmp_path / "run")
    resumed.load_checkpoint(tmp_path / "run")
    for step in range(20, 40):
        resumed.step(batch(name, step))
    assert exported(resumed, tmp_path) == exported(whole, tmp_path)
    for key, value in whole.parameters.items():
        np.testing.assert_array_equal(resumed.parameters[key], value)

    other = float_model(name)
    other.graph.initializer[0].CopyFrom(numpy_helper.from_array(arrays(other)["w1"] * 2, "w1"))
    with pytest.raises(CheckpointError, match="teacher had other weights"):
        suture.Trainer(model, teacher=other).load_checkpoint(tmp_path / "run")


def test_a_run_from_before_masters_goes_on_with_its_floats_alone():
    """The release before masters wrote the checkpoint after two steps, with the losses of its next two as `extra`."""
    _, model = quantized("4 bits")
    trainer = suture.Trainer(model, optimizer=optax.adam(0.1))
    expected = trainer.load_checkpoint(FOLDER / "format_2" / "quantized.checkpoint.safetensors")
    assert list(trainer.parameters) == ["b1"]
    losses = [trainer.step(batch("dense", step), np.arange(32) % 8) for step in (2, 3)]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_patterns_select_masters_scales_and_zero_points():
    _, model = quantized("4 bits with zero points")

    def trained(trainable=None, frozen=()):
        return set(suture.Trainer(model, trainable=trainable, frozen=frozen).parameters)

    assert trained("down") == {"w2_Q4", "w2_scales.log_gain", "w2_zero_points.shift"}
    assert trained("*.scales") == {"w1_scales.log_gain", "w2_scales.log_gain"}
    assert trained("down", ["*.weight", "w2_zero_points"]) == {"w2_scales.log_gain"}
    assert trained("w2_scales") == {"w2_scales"}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["4 bits", "qdq per channel", "operators per channel"])
def test_scales_train_alone_and_a_frozen_bias_keeps_its_value(form, tmp_path):
    name, model = quantized(form)
    trainer, feed = suture.Trainer(model, optimizer=optax.adam(1e-2), trainable="*.log_gain"), batch(name)
    losses = [float(trainer.step(feed, np.arange(32) % 8)) for _ in range(30)]
    tuned = exported(trainer, tmp_path)
    assert losses[-1] < losses[0]
    assert_runs_as_predicted(trainer, tuned, feed)
    before, after = (Masters(suture.load(each)).found.weights for each in (model, tuned))
    for key, weight in before.items():
        if key.startswith("b"):
            np.testing.assert_allclose(after[key].real(), weight.real(), atol=weight.step.max())
        else:
            np.testing.assert_array_equal(after[key].codes.values, weight.codes.values)


def test_kernels_keep_the_ranges_and_the_symmetry_that_they_count_on():
    _, model = quantized("qdq per channel")
    masters = Masters(suture.load(model))
    stored = masters.stored({name: tensor.values * 9 + 0.3 for name, tensor in masters.parameters.items()})
    assert not masters.shifts
    assert np.abs(stored["w1_quantized"]).max() == 64
    np.testing.assert_allclose(stored["b1_quantized_scale"], stored["x_scale"] * stored["w1_scale"], rtol=1e-6)


def test_the_scales_of_integers_that_the_caller_feeds_or_reads_stay():
    text = """g (uint8[n, 4] x) => (uint8[n, 3] y) {
        h = QLinearMatMul(x, xs, z, w, ws, wz, hs, z)
        y = com.microsoft.QLinearAdd(h, hs, z, h, hs, z, ys, z)
    }"""
    tables = {name: np.float32(k / 50) for k, name in enumerate(("xs", "ws", "hs", "ys"), 1)}
    model = parse(text, imports=', "com.microsoft": 1', w=codes(4, 3), z=np.uint8(9), wz=np.uint8(128), **tables)
    assert set(Masters(suture.load(model)).parameters) == {"w", "ws.log_gain", "hs.log_gain"}


@settings(max_examples=12, derandomize=True)
@given(st.sampled_from([2, 4, 8]), st.integers(1, 50), st.sampled_from(["none", "packed", "float"]), st.integers(0, 9))
def test_packed_weights_compute_in_onnxruntime_what_their_masters_say(bits, length, zeros, seed):
    blocks, zeros = -(-length // 16), "none" if (zeros, bits == 4) == ("float", False) else zeros
    tables = {"none": None, "packed": codes(3, -(-blocks * bits // 8), seed=seed), "float": normal(3, blocks) + 8}
    inputs = [np.eye(length, dtype="f"), codes(3, blocks, 2 * bits, seed=seed), normal(3, blocks), tables[zeros]]
    model, feed = one_node("MatMulNBits", inputs, stored=[1, 2, 3], K=length, N=3, block_size=16, bits=bits)
    masters = Masters(source := suture.load(model))
    np.testing.assert_allclose(masters.parameters["in1"].values, run_exactly(model, feed), rtol=1e-5, atol=1e-5)

    values = {name: each.values + normal(*each.shape, seed=seed) / 2 for name, each in masters.parameters.items()}
    tuned, training = source.copy(), source.copy()
    for name, value in masters.stored(values).items():
        tuned.initializers[name].values = value
    masters.insert(training, values)
    for name, value in values.items():
        training.initializers[name].values = value
    np.testing.assert_allclose(*(run_exactly(m.to_proto(), feed) for m in (tuned, training)), rtol=1e-5, atol=1e-4)


def tied_embedding():
    text = """g (int64[n] x) => (float[n, 6] y) {
        rows = Reshape(w, shape)
        e = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 16>(rows, x, s)
        y = com.microsoft.MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(e, w, s)
    }"""
    model = parse(text, imports=', "com.microsoft": 1', w=codes(6, 2, 8), s=normal(6, 2) / 20, shape=[6, 16])
    return model, {"x": np.arange(6)}, "w"


def half_precision():
    text = """g (float16[n, 32] x) => (float16[n, 6] y) {
        y = com.microsoft.MatMulNBits<K = 32, N = 6, bits = 4, block_size = 16>(x, w, s)
    }"""
    model = parse(text, imports=', "com.microsoft": 1', w=codes(6, 2, 8), s=np.float16(normal(6, 2) / 20))
    return model, {"x": normal(6, 32, dtype=np.float16)}, "w"


def float8():
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    text = "g (float[n, 4] x) => (float[n, 6] y) { d = DequantizeLinear(w, s)\n y = MatMul(x, d) }"
    return parse(text, w=(normal(4, 6) * 99).astype(dtype), s=np.float32(0.003)), {"x": normal(6, 4)}, "w"


def recurrent():
    text = """g (float[t, n, 4] x) => (float[n, 6] y) {
        all, h = LSTM<hidden_size = 6>(x, w, r)
        y = Squeeze(h, first)
    }"""
    model = parse(text, w=normal(1, 24, 4) / 2, r=normal(1, 24, 6) / 2, first=[0])
    return through_files(quantize_dynamic, model, reduce_range=True), {"x": normal(3, 6, 4)}, "r_quantized"


@pytest.mark.slow
@pytest.mark.parametrize("make", [tied_embedding, half_precision, float8, recurrent])
def test_rarer_forms(make, tmp_path):
    model, feed, name = make()
    trainer = suture.Trainer(model, optimizer=optax.adam(1e-2))
    losses = [float(trainer.step(feed, (np.arange(6) + 1) % 6)) for _ in range(30)]
    tuned = exported(trainer, tmp_path)
    assert losses[-1] < 0.9 * losses[0]
    assert outline(tuned) == outline(model)
    assert arrays(tuned)[name].tobytes() != arrays(model)[name].tobytes()
    assert relative_error(trainer.predict(feed)["y"], run_exactly(tuned, feed)) < 2e-3


@pytest.mark.slow
def test_a_bias_that_is_rounded_in_the_graph_has_a_gradient_and_does_not_disturb_the_scales():
    text = """g (float[n, 2, 5] x) => (float[n, 3, 4] y) {
        q, xs, xz = DynamicQuantizeLinear(x)
        s = Mul(xs, ws)
        steps = Div(bias, s)
        whole = Floor(steps)
        codes = Cast<to = 6>(whole)
        column = Reshape(codes, shape)
        sums = ConvInteger(q, w, xz, wz)
        total = Add(sums, column)
        wide = Cast<to = 1>(total)
        y = Mul(wide, s)
    }"""
    model = parse(text, w=codes(3, 2, 2), ws=np.float32(0.01), wz=np.uint8(128), bias=normal(3) * 9, shape=[1, -1, 1])
    feed, target = {"x": normal(4, 2, 5)}, normal(4, 3, 4)
    found = suture.Trainer(model, "mse").compute_gradients(feed, target)
    y = run_exactly(model, feed)
    slope = 2 * (y - target) / y.size
    assert set(found) == {"bias", "w", "ws.log_gain"}
    np.testing.assert_allclose(found["bias"], slope.sum((0, 2)), rtol=1e-4)
    np.testing.assert_allclose(found["ws.log_gain"], (slope * (y - normal(3)[:, None] * 9)).sum(), atol=0.01)


def test_no_error_names_a_pattern_that_the_user_did_not_give():
    bare = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")
    attempts = [
        lambda: suture.Trainer(bare),
        lambda: suture.Trainer(bare, teacher=bare),
        lambda: suture.Trainer(bare, lora=passes.LoRA()),
        lambda: passes.Pipeline([passes.Gradient()]).run(quantized("qdq")[1]),
    ]
    for attempt in attempts:
        with pytest.raises(suture.SutureError) as caught:
            attempt()
        assert "*" not in str(caught.value)
