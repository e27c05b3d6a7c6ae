"""Models whose first axis has a fixed size."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import suture
from tests.runtime.training.models import assert_close
from tests.support import normal, parse, run_onnxruntime

NORM = {"s": 1 + normal(3) / 9, "b": normal(3), "mean": np.zeros(3, np.float32), "var": np.ones(3, np.float32)}


def normalized(size, middle="f = Reshape(x, flat)", producer=""):
    text = f"""g (float[{size}, 2, 2] x) => (float[{size}, 3] y) {{
        {middle} h = MatMul(f, w) y = BatchNormalization(h, s, b, mean, var) }}"""
    model = parse(text, w=normal(4, 3), flat=np.array([size if isinstance(size, int) else -1, 4]), **NORM)
    model.producer_name = producer
    return model


@pytest.mark.parametrize(("size", "producer"), [(1, ""), (2, "pytorch")])
def test_batch_normalization_sees_the_whole_batch(size, producer):
    x, labels = normal(6, 2, 2), normal(6, 3)

    def loss(p):
        h = x.reshape(6, 4) @ p["w"]
        return (((h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-5) * p["s"] + p["b"] - labels) ** 2).mean()

    trainer = suture.Trainer(normalized(size, producer=producer), "mse", optax.sgd(0.1), ["w", "s", "b"])
    before = trainer.parameters
    trainer.step({"x": x}, labels)
    assert_close(trainer.parameters, jax.tree.map(lambda p, g: p - 0.1 * g, before, jax.grad(loss)(before)), 1e-4)
    h = x.reshape(6, 4) @ normal(4, 3)
    assert_close(trainer.statistics, {"mean": 0.1 * h.mean(0), "var": 0.9 + 0.1 * h.var(0, ddof=int(bool(producer)))})
    exported = run_onnxruntime(trainer.to_model(), {"x": x[:size]})["y"]
    np.testing.assert_allclose(trainer.predict({"x": x})["y"][:size], exported, atol=1e-5)


def test_a_lone_example_is_normalized_by_the_running_statistics():
    trainer, batch = suture.Trainer(normalized("n"), "mse"), ({"x": normal(1, 2, 2)}, normal(1, 3))
    expected = np.mean((run_onnxruntime(normalized("n"), batch[0])["y"] - batch[1]) ** 2)
    assert trainer.step(*batch) == pytest.approx(expected, rel=1e-5)
    assert_close(trainer.statistics, {name: NORM[name] for name in ("mean", "var")}, 0)


def test_a_graph_that_holds_for_one_example_only_keeps_its_statistics():
    with pytest.warns(suture.TrainingWarning, match="'mean', 'var'.*one example at a time"):
        trainer = suture.Trainer(normalized(1, "f = Flatten<axis = 0>(x)"), "mse")
    assert not trainer.statistics


@pytest.mark.parametrize(("options", "is_live"), [({}, True), ({"frozen": "last"}, True), ({"frozen": "w"}, False)])
def test_a_norm_with_no_scale_follows_the_weights_before_it(options, is_live):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        ones = Constant<value = float[3] {1, 1, 1}>() zeros = Constant<value = float[3] {0, 0, 0}>()
        h = MatMul(x, w) a = BatchNormalization(h, ones, zeros, mean, var) y = MatMul(a, last) }"""
    model = parse(text, w=normal(4, 3), last=np.eye(3, dtype=np.float32), mean=NORM["mean"], var=NORM["var"])
    model.producer_name = "pytorch"
    trainer = suture.Trainer(model, "mse", trainable=["w", "last"], **options)
    assert set(trainer.statistics) == ({"mean", "var"} if is_live else set())
    if not options:
        assert trainer.step({"x": normal(5, 4)}, np.zeros((5, 3))) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("size", "node", "cause"),
    [
        (1, "all, y = RNN<hidden_size = 3>(h, r, r)", "RNN"),
        (2, "y = Softmax<axis = 0>(h)", "Softmax"),
        (2, "y = CumSum(h, zero)", "CumSum"),
        (2, "t = Transpose<perm = [1, 2, 0]>(h) y = Conv(t, kernel)", "Conv"),
        (2, "t = Transpose<perm = [1, 0, 2]>(h) u = Transpose<perm = [1, 2, 0]>(h) y = MatMul(t, u)", "MatMul"),
    ],
)
def test_a_time_axis_is_never_split(size, node, cause):
    weights = {"w": normal(3, 3), "r": normal(1, 3, 3), "kernel": normal(3, 3, 1), "zero": np.int64(0)}
    model = parse(f"g (float[{size}, n, 3] x) => (float[a, b, c] y) {{ h = MatMul(x, w) {node} }}", **weights)
    with pytest.raises(suture.SutureError, match=f"'x': expected {size} .* found 4.*not the batch.*{cause}"):
        suture.Trainer(model, "mse", trainable="w").predict({"x": normal(4, 5, 3)})


def test_predictions_are_joined_along_the_axis_that_the_batch_has_moved_to():
    text = "g (float[2, 5, 3] x) => (float[5, 2, 3] y) { h = MatMul(x, w) y = Transpose<perm = [1, 0, 2]>(h) }"
    found = suture.Trainer(parse(text, w=normal(3, 3)), "mse").predict({"x": (x := normal(4, 5, 3))})
    assert_close(found, {"y": (x @ normal(3, 3)).transpose(1, 0, 2)})


def test_a_loss_that_compares_examples_sees_the_whole_batch_of_a_fixed_file():
    model = parse("g (float[1, 4] x) => (float[1, 3] y) { y = MatMul(x, w) }", w=normal(4, 3))
    trainer, x = suture.Trainer(model, lambda outputs, labels: outputs["y"].var(0).sum()), normal(6, 4)
    np.testing.assert_allclose(trainer.predict({"x": x})["y"], x @ normal(4, 3), atol=1e-5)
    np.testing.assert_allclose(trainer.step({"x": x}), (x @ normal(4, 3)).var(0).sum(), rtol=1e-5)
    assert trainer.to_model().graph.inputs[0].shape == (1, 4)
