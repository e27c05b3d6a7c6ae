import numpy as np
import optax
import pytest

import suture
from suture.graph import infer_types
from suture.passes import MixedPrecision, Pipeline
from tests.runtime.training import models
from tests.runtime.training.models import assert_identical, batch, classifier
from tests.support import normal, parse, relative_error, run_onnxruntime


def attention():
    return parse(
        """block (float[n, 4] x, float[n, n] mask, float[n, 1] positions) => (float[n, 4] y, float[n, 2] turned) {
            m = MatMul(x, w)
            q = Add(m, b)
            k = Transpose(q)
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            p = Softmax(masked)
            mixed = MatMul(p, q)
            residual = Add(mixed, x)
            y = LayerNormalization(residual, scale)
            angles = MatMul(positions, frequencies)
            turned = Sin(angles)
        }""",
        w=normal(4, 4) / 2,
        b=normal(4),
        scale=np.ones(4, np.float32),
        frequencies=np.float32([[1, 0.1]]),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 2e-3)])
def test_products_are_narrow_and_sensitive_ops_are_not(dtype, tolerance):
    model = Pipeline([MixedPrecision(dtype)]).run(attention())
    infer_types(model)
    narrow = [node.op for node in model.graph.nodes if node.op != "Cast" and node.outputs[0].dtype.name == dtype]
    assert narrow == ["MatMul", "Add", "Transpose", "MatMul", "MatMul"]
    assert {tensor.dtype.name for tensor in model.initializers.values()} == {"float32"}

    mask = np.triu(np.full((3, 3), np.finfo(np.float32).min))  # its first row masks everything
    feed = {"x": normal(3, 4), "mask": mask, "positions": np.float32([[1], [1001], [4099]])}
    expected, found = run_onnxruntime(attention(), feed), suture.compile(attention(), precision=dtype)(feed)
    assert found["y"].dtype == np.float32
    assert 1e-6 < relative_error(found["y"], expected["y"]) < tolerance
    assert relative_error(found["turned"], expected["turned"]) < 1e-4


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_training_stays_close_to_float32(precision):
    batches = [batch(seed) for seed in range(10)]
    expected, _ = models.train_in_jax(models.cross_entropy, models.weights(), optax.sgd(0.1), batches)
    trainer = suture.Trainer(classifier(), optimizer=optax.sgd(0.1), precision=precision)
    np.testing.assert_allclose([trainer.step(*each) for each in batches], expected, rtol=2e-2)
    assert {value.dtype.name for value in trainer.parameters.values()} == {"float32"}
    assert (trainer.loss_scale is not None) == (precision == "float16")


def linear(dtype="float"):
    w = np.ones((4, 1), {"float": np.float32, "float16": np.float16}[dtype])
    return parse(f"net ({dtype}[n, 4] x) => ({dtype}[n, 1] y) {{ y = MatMul(x, w) }}", w=w)


def test_loss_scaling_keeps_small_gradients_and_backs_off_from_large_ones():
    inputs = {"x": np.ones((2, 4), np.float32)}
    trainer = suture.Trainer(linear(), lambda outputs, gain: outputs["y"] * gain, optax.sgd(0.01), precision="float16")
    trainer.step(inputs, np.float32(1e-8))  # zero, in float16
    np.testing.assert_allclose(trainer.gradients["w"], 1e-8, rtol=1e-2)
    before = trainer.parameters
    with pytest.warns(suture.TrainingWarning, match="loss scale is now"):
        for _ in range(3):
            trainer.step(inputs, np.float32(10))
        trainer.wait()
    assert_identical(trainer.parameters, before)
    trainer.step(inputs, np.float32(10))
    assert (trainer.skipped_steps, trainer.loss_scale) == (3, 2**12)
    np.testing.assert_allclose(trainer.parameters["w"], 0.9, rtol=1e-3)


def test_a_float16_file_gets_float32_master_weights():
    trainer = suture.Trainer(linear("float16"), "l1", optax.sgd(1e-4))
    for _ in range(10):  # each step alone is too small for float16 to show
        trainer.step({"x": np.ones((1, 4), np.float16)}, np.zeros(1))
    np.testing.assert_allclose(trainer.parameters["w"], 0.999, rtol=1e-5)
    assert_identical(trainer.to_model().initializers["w"].values, np.full((4, 1), 0.999, np.float16))
