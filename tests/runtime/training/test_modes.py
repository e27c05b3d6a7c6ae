import numpy as np
import onnx
import optax
import pytest

import suture
from tests.runtime.training.models import assert_close
from tests.support import normal, op_types, parse, run_onnxruntime


def normalizer(opset=15, node="y = BatchNormalization<momentum = 0.9>(h, scale, bias, mean, variance)"):
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    return parse(
        f"net (float[n, 2] x) => (float[n, 2] y) {{ h = MatMul(x, w) \n {node} }}",
        opset,
        w=np.eye(2, dtype=np.float32),
        scale=ones,
        bias=zeros,
        mean=zeros,
        variance=ones,
    )


DATA = {"x": np.float32([[3, 4], [7, 6]])}
TRAINING_FORM = "y, m, v = BatchNormalization<momentum = 0.9, training_mode = 1>(h, scale, bias, mean, variance)"


@pytest.mark.parametrize("model", [normalizer(9), normalizer(15), normalizer(15, TRAINING_FORM)])
def test_running_statistics_update_and_export_in_inference_mode(model, tmp_path):
    trainer = suture.Trainer(model, "mse", optax.sgd(0.0))
    assert trainer.step(DATA, np.zeros((2, 2))) == pytest.approx(1, rel=1e-4)  # normalized by the batch
    assert_close(trainer.statistics, {"mean": [0.5, 0.5], "variance": [1.3, 1.0]})
    trainer.evaluate(DATA, np.zeros((2, 2)))
    expected = {"y": (DATA["x"] - 0.5) / np.sqrt(np.array([1.3, 1.0]) + 1e-5)}
    assert_close(trainer.predict(DATA), expected)

    trainer.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    assert (list(tuned.graph.node[-1].output), tuned.opset_import) == (["y"], model.opset_import)
    assert_close(run_onnxruntime(tuned, DATA), expected)


@pytest.mark.parametrize("options", [{"trainable": "w"}, {"frozen": ["mean"]}, {"update_statistics": False}])
def test_a_frozen_layer_keeps_and_uses_its_statistics(options):
    trainer = suture.Trainer(normalizer(15, TRAINING_FORM), "mse", optax.sgd(0.01), **options)
    assert trainer.step(DATA, np.zeros((2, 2))) == pytest.approx(np.mean(DATA["x"] ** 2), rel=1e-4)
    assert trainer.to_model().initializers["mean"].values.tolist() == [0, 0]


def test_a_layer_that_runs_twice_updates_twice():
    node = "BatchNormalization<momentum = 0.9>(h, scale, bias, mean, variance)"
    trainer = suture.Trainer(normalizer(15, f"a = {node} \n b = {node} \n y = Add(a, b)"), "mse")
    trainer.step(DATA, np.zeros((2, 2)))
    np.testing.assert_allclose(trainer.statistics["mean"], [0.95, 0.95], rtol=1e-5)


def dropping(opset, node):
    constants = {} if opset < 12 else {"ratio": np.float32(0.25), "on": np.array(True)}
    text = f"net (float[n, 50] x) => (float[n, 50] y) {{ h = Mul(x, w) \n y = {node} }}"
    return parse(text, opset, w=np.ones(50, np.float32), **constants)


@pytest.mark.parametrize(
    ("opset", "node"), [(10, "Dropout<ratio = 0.25>(h)"), (13, "Dropout(h, ratio)"), (13, "Dropout(h, ratio, on)")]
)
def test_dropout_follows_the_mode_and_the_seed(opset, node):
    inputs, zeros = {"x": np.ones((40, 50), np.float32)}, np.zeros((40, 50))

    def losses(**options):
        trainer = suture.Trainer(dropping(opset, node), "mse", optax.sgd(0.0), **options)
        return trainer, [float(trainer.step(inputs, zeros)) for _ in range(2)]

    trainer, found = losses()
    assert found[0] != found[1]
    np.testing.assert_allclose(found, 1 / 0.75, rtol=0.05)
    assert trainer.gradients["w"].sum() == pytest.approx(2 * found[1], rel=1e-5)  # the backward pass has the same mask
    assert trainer.evaluate(inputs, zeros) == pytest.approx(1)
    assert_close(run_onnxruntime(trainer.to_model(), inputs), {"y": inputs["x"]})
    if "on" in node:
        assert "Dropout" not in op_types(trainer.to_model())
        assert losses()[1] == found != losses(seed=1)[1]
        assert losses(dropout=False)[1] == pytest.approx([1, 1])


def test_a_mode_that_is_an_input_need_not_be_fed():
    model = parse(
        "net (float[n, 50] x, bool training) => (float[n, 50] y) { h = Mul(x, w) \n y = Dropout(h, ratio, training) }",
        w=np.ones(50, np.float32),
        ratio=np.float32(0.5),
    )
    trainer, inputs = suture.Trainer(model, "mse"), {"x": normal(40, 50)}
    assert trainer.step(inputs, inputs["x"]) == pytest.approx(np.mean(inputs["x"] ** 2), rel=1e-4)
    assert_close(trainer.predict(inputs | {"training": np.array(False)}), {"y": inputs["x"]}, 1e-3)
    assert [tensor.name for tensor in trainer.to_model().graph.inputs] == ["x", "training"]
