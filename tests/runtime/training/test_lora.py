import functools

import ml_dtypes
import numpy as np
import onnx
import optax
import pytest

import suture
from suture.passes import LoRA, MergeLoRA, Pipeline
from tests.runtime.training import models
from tests.runtime.training.models import assert_close, batch, classifier
from tests.support import normal, op_types, parse, relative_error, run_onnxruntime


def test_adapters_follow_jax_and_save_alone_swap_and_merge(tmp_path):
    lora, base = LoRA(["w1", "w2"], rank=2, alpha=4), models.weights()
    trainer = suture.Trainer(classifier(opset=11), optimizer=optax.adam(0.05), lora=lora)
    start, batches, inputs = trainer.parameters, [batch(seed) for seed in range(4)], batch(9)[0]
    assert {name: value.shape for name, value in start.items()} == {
        "w1.lora_A.weight": (2, 4),
        "w1.lora_B.weight": (8, 2),
        "w2.lora_A.weight": (2, 8),
        "w2.lora_B.weight": (3, 2),
    }

    def loss(p, *example):
        first, second = (2 * p[f"{name}.lora_B.weight"] @ p[f"{name}.lora_A.weight"] for name in ("w1", "w2"))
        return models.cross_entropy(base | {"w1": base["w1"] + first.T, "w2": base["w2"] + second}, *example)

    losses, _ = models.train_in_jax(loss, start, optax.adam(0.05), batches)
    np.testing.assert_allclose([trainer.step(*each) for each in batches], losses, rtol=1e-5)
    tuned = trainer.predict(inputs)

    trainer.export(tmp_path / "merged.onnx")
    merged = onnx.load(tmp_path / "merged.onnx")
    onnx.checker.check_model(merged, full_check=True)
    assert [node.op_type for node in merged.graph.node] == op_types(suture.load(classifier()))
    assert ([tensor.name for tensor in merged.graph.initializer], merged.opset_import[0].version) == (list(base), 11)
    assert_close(run_onnxruntime(merged, inputs), tuned)
    assert_close(run_onnxruntime(trainer.to_model(merge=False), inputs), tuned)

    trainer.save_parameters(tmp_path / "adapter.safetensors")
    session = suture.compile(Pipeline([lora]).run(classifier(opset=11)))
    assert_close(session(inputs), run_onnxruntime(classifier(), inputs))
    compiles = session.compile_count
    session.update_initializers(tmp_path / "adapter.safetensors")
    assert_close(session(inputs), tuned)
    assert session.compile_count == compiles

    other = Pipeline([LoRA(["w1", "w2"], rank=2)]).run(classifier(opset=11))
    for use in (
        suture.compile(other).update_initializers,
        suture.Trainer(other).set_parameters,
        lambda path: suture.compile(other, initializers=path),
        lambda path: suture.Trainer(other, initializers=path),
    ):
        with pytest.raises(suture.SutureError, match=r"alpha / rank = 2\.0, and the model has 1\.0"):
            use(tmp_path / "adapter.safetensors")


def quantized():
    rng = np.random.default_rng(0)
    return parse(
        """net (float[n, 4] x) => (float[n, 3] logits) {
            w = DequantizeLinear(bytes, step)
            h = MatMul(x, w)
            logits = com.microsoft.MatMulNBits<K = 32, N = 3, bits = 4, block_size = 16>(h, nibbles, scales)
        }""",
        imports=', "com.microsoft": 1',
        bytes=rng.integers(-100, 100, (4, 32), np.int8),
        step=np.full(32, 0.01, np.float32),
        nibbles=rng.integers(0, 256, (3, 2, 8), np.uint8),
        scales=np.full(6, 0.03, np.float32),
    )


def tied():
    return parse(
        """net (float[n, 4] x) => (float[n, 4] logits) {
            h = Gemm<alpha = 0.5>(x, w)
            t = Transpose(w)
            logits = MatMul(h, t)
        }""",
        w=normal(4, 6),
    )


@pytest.mark.parametrize("model", [quantized, tied])
def test_quantized_and_tied_layers(model):
    trainer = suture.Trainer(model(), optimizer=optax.adam(0.03), pipeline="simplify,lora{rank=2}")
    losses = [trainer.step(*batch()) for _ in range(15)]
    assert losses[-1] < losses[0] / 2
    assert len(trainer.parameters) == 4
    assert all(np.abs(value).max() > 0 for value in trainer.gradients.values())
    # onnxruntime would otherwise fuse the first layer, and round its input to 8 bits.
    exported = suture.compile(trainer.to_model())(batch()[0])
    assert_close(exported, trainer.predict(batch()[0]), 1e-4)
    assert_close(run_onnxruntime(trainer.to_model(), batch()[0]), exported, 5e-2)


@pytest.mark.parametrize(
    ("stored", "used", "size", "is_merged"),
    [
        ("float", "float", 1e-3, True),
        ("bfloat16", "bfloat16", 1e-3, False),
        ("float", "bfloat16", 1e-3, False),
        ("float16", "float16", 1e-3, False),
        ("float16", "float16", 0.3, True),
    ],
)
def test_an_adapter_is_merged_only_if_rounding_keeps_it(stored, used, size, is_merged):
    types = {"float": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(types[used]))
    text = f"net ({used}[n, 16] x) => ({used}[n, 16] y) {{ v = Cast<to = {to}>(w)\n y = MatMul(x, v) }}"
    base = normal(16, 16).astype(types[stored])
    model = Pipeline([LoRA(rank=2)]).run(parse(text, w=base))
    model.initializers["w.lora_B.weight"].values = up = normal(16, 2) * np.float32(size) * 4
    change = (up @ model.initializers["w.lora_A.weight"].values).T
    merged = Pipeline([MergeLoRA()]).run(model).initializers
    if is_merged:
        assert list(merged) == ["w"]
        assert relative_error(merged["w"].values.astype(np.float32) - base, change) < 0.02
    else:
        assert_close({"w": merged["w"].values, "B": merged["w.lora_B.weight"].values}, {"w": base, "B": up}, 0)
    assert list(Pipeline("merge-lora{tolerance=2}").run(model).initializers) == ["w"]


class Calibration:
    def __init__(self):
        self.get_next = functools.partial(next, (batch(seed, 64)[0] for seed in range(2)), None)


@pytest.mark.parametrize(
    ("form", "op"),
    [("dynamic", "MatMulInteger"), ("QDQ", "QuantizeLinear"), ("QOperator", "QLinearMatMul"), ("QOperator", "QGemm")],
)
@pytest.mark.slow
def test_layers_that_quantize_their_activations(form, op, tmp_path):
    """onnxruntime's own quantizer writes the files. The first layer's gradient passes through all of the second."""
    from onnxruntime import quantization

    source, path, (inputs, labels) = tmp_path / "float.onnx", tmp_path / "int8.onnx", batch(size=64)
    onnx.save(classifier(hidden=16), source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path)
    else:
        quantization.quantize_static(source, path, Calibration(), quant_format=quantization.QuantFormat[form])
    assert op in op_types(suture.load(path))
    lora = LoRA("w2*" if op == "QGemm" else "w1*", rank=2)
    trainer, twin = (suture.Trainer(each, optimizer=optax.adam(0.05), lora=lora) for each in (path, source))
    assert_close(trainer.predict(inputs), suture.compile(path)(inputs))
    twin.set_parameters(dict(zip(twin.parameters, trainer.parameters.values())))
    found, expected = (each.compute_gradients(inputs, labels)[list(each.parameters)[1]] for each in (trainer, twin))
    assert relative_error(found, expected) < 0.1
    losses = [trainer.step(inputs, labels) for _ in range(20)]
    assert losses[-1] < 0.7 * losses[0]
    exported = run_onnxruntime(trainer.to_model(), inputs)["logits"]
    assert relative_error(exported, trainer.predict(inputs)["logits"]) < 0.03


def test_an_adapter_is_not_merged_into_a_weight_that_the_graph_quantizes():
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        q = QuantizeLinear(w, step)
        v = DequantizeLinear(q, step)
        y = MatMul(x, v)
    }"""
    model = Pipeline("lora{rank=1},merge-lora").run(parse(text, w=normal(4, 3), step=np.float32(0.1)))
    assert list(model.initializers) == ["w", "step", "w.lora_A.weight", "w.lora_B.weight"]


def test_a_target_that_matches_nothing():
    with pytest.raises(suture.SutureError, match=r"matches 'w3'\. Did you mean"):
        suture.Trainer(classifier(), lora=LoRA("w3"))
