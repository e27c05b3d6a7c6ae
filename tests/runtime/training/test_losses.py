import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest

import suture
from suture.passes import Loss
from tests.runtime.training import models
from tests.runtime.training.models import assert_close, batch, classifier
from tests.support import normal, parse, run_onnxruntime

xent = optax.softmax_cross_entropy_with_integer_labels


def assert_follows(trainer, reference, inputs, labels):
    value, gradients = jax.value_and_grad(reference)(trainer.parameters)
    np.testing.assert_allclose(trainer.step(inputs, labels), value, rtol=1e-5)
    assert_close(trainer.gradients, gradients)


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("binary_cross_entropy", optax.sigmoid_binary_cross_entropy),
        ("mse", optax.squared_error),
        ("l1", lambda x, y: jnp.abs(x - y)),
    ],
)
def test_elementwise_losses(kind, reference):
    inputs, labels = batch()[0], (normal(8, 3) > 0).astype(np.float64)
    inputs["x"][0] *= 200 if kind == "binary_cross_entropy" else 1
    trainer = suture.Trainer(classifier(), kind)
    assert_follows(trainer, lambda p: reference(models.logits(p, inputs["x"]), labels).mean(), inputs, labels)
    for wrong in (labels.T, labels[:, 0], labels[:1]):
        with pytest.raises(suture.SutureError, match=r"expected the shape \[8, 3\]"):
            trainer.step(inputs, wrong)


def tagger():
    return parse("tag (float[n, t, 4] x) => (float[n, t, 5] logits) { logits = MatMul(x, w) }", w=normal(4, 5))


@pytest.mark.parametrize("shift", [False, True])
def test_cross_entropy_for_each_token_with_ignored_labels(shift):
    x, labels = normal(2, 3, 4), np.array([[1, -100, 4], [0, 2, -100]], np.int32)

    def reference(p):
        logits, wanted = ((x @ p["w"])[:, :-1], labels[:, 1:]) if shift else (x @ p["w"], labels)
        return xent(logits[wanted >= 0], wanted[wanted >= 0]).mean()

    trainer = suture.Trainer(tagger(), Loss("cross_entropy", shift=shift))
    assert_follows(trainer, reference, {"x": x}, labels)
    with pytest.raises(suture.SutureError, match=r"expected the shape \[2, 3\], found \[3, 2\]"):
        trainer.step({"x": x}, labels.T)


def test_cross_entropy_over_a_vocabulary():
    x, labels = normal(4, 64, 4), np.arange(256).reshape(4, 64) * 19
    model = parse("lm (float[n, t, 4] x) => (float[n, t, 5000] logits) { logits = MatMul(x, w) }", w=normal(4, 5000))
    assert_follows(suture.Trainer(model), lambda p: xent(x @ p["w"], labels).mean(), {"x": x}, labels)


def test_classes_on_another_axis():
    x, labels = normal(2, 3, 4), np.arange(10).reshape(2, 5) % 3
    trainer = suture.Trainer(tagger(), Loss(axis=1))
    assert_follows(trainer, lambda p: xent(x @ p["w"], labels, axis=1).mean(), {"x": x}, labels)


def test_labels_are_checked():
    trainer, (inputs, labels) = suture.Trainer(classifier()), batch()
    for wrong, message in [
        (None, "needs the labels"),
        (labels[:5], r"expected the shape \[8\], found \[5\]"),
        (np.eye(3, dtype=int)[labels], r"expected the shape \[8\], found \[8, 3\]"),
        (labels + 0.5, "expects integer classes, found float64"),
    ]:
        with pytest.raises(suture.SutureError, match=message):
            trainer.step(inputs, wrong)
    forms = [(inputs, labels.tolist()), (inputs, labels[:, None]), (inputs, jnp.asarray(labels))]
    forms += [(inputs, {"labels": labels}), (inputs | {"labels": labels}, None)]
    assert {float(trainer.evaluate(*form)) for form in forms} == {float(trainer.evaluate(inputs, labels))}
    with pytest.raises(suture.SutureError, match="expects 0 to 1, found -100"):
        suture.Trainer(classifier(), "binary_cross_entropy").step(inputs, np.full((8, 3), -100))


@pytest.mark.parametrize("kind", ["mse", "cross_entropy"])
def test_labels_that_are_shaped_like_an_input_must_still_fit_the_output(kind):
    text = "g (float[n, t, c] x) => (float[t, n, c] y) { h = Mul(x, w)\n y = Transpose<perm = [1, 0, 2]>(h) }"
    trainer = suture.Trainer(parse(text, w=normal(3)), kind)
    for x in (normal(2, 2, 3), normal(2, 5, 3)):  # the first cannot show which axis is which
        like_input = x if kind == "mse" else x.argmax(-1)
        y, labels = (x * normal(3)).swapaxes(0, 1), like_input.swapaxes(0, 1)
        expected = optax.squared_error(y, labels) if kind == "mse" else xent(y, labels)
        np.testing.assert_allclose(trainer.evaluate({"x": x}, labels), expected.mean(), rtol=1e-5)
    with pytest.raises(suture.SutureError, match=r"expected the shape \[5, 2.*found \[2, 5"):
        trainer.step({"x": x}, like_input)


def two_heads():
    return parse(
        """heads (float[n, 4] x) => (float[n, 3] kind, float[n, 2] place, float penalty) {
            kind = MatMul(x, a)
            place = MatMul(x, b)
            penalty = ReduceSumSquare<keepdims = 0>(b)
        }""",
        a=normal(4, 3),
        b=normal(4, 2),
    )


def three_terms(outputs, labels):
    distance = optax.squared_error(outputs["place"], labels["place"]).mean()
    return xent(outputs["kind"], labels["kind"]).mean() + 0.5 * distance + outputs["penalty"]


@pytest.mark.parametrize(
    "loss", [three_terms, [Loss("cross_entropy", of="kind"), Loss("mse", of="place", weight=0.5), "penalty"]]
)
def test_two_outputs_and_three_terms(loss):
    inputs, classes = batch()
    labels, x = {"kind": classes, "place": normal(8, 2)}, inputs["x"]

    def reference(p):
        return three_terms({"kind": x @ p["a"], "place": x @ p["b"], "penalty": (p["b"] ** 2).sum()}, labels)

    trainer = suture.Trainer(two_heads(), loss)
    assert_follows(trainer, reference, inputs, labels)
    with pytest.raises(suture.SutureError, match=r"\[8, 2\].*\[8, 3\]"):
        trainer.step(inputs, labels | {"place": normal(8, 3)})


def test_a_loss_that_the_model_computes():
    model = parse(
        """own (float[n, 4] x, int64[n] labels) => (float loss, float[n, 3] logits) {
            logits = MatMul(x, w)
            loss = SoftmaxCrossEntropyLoss(logits, labels)
        }""",
        w=normal(4, 3),
    )
    inputs, labels = batch()
    trainer = suture.Trainer(model, "loss", optax.sgd(0.1))
    for example in ((inputs, labels), (inputs | {"labels": labels}, None)):
        assert_follows(trainer, lambda p: xent(inputs["x"] @ p["w"], labels).mean(), *example)


def test_a_python_loss_with_a_head_of_its_own(tmp_path):
    def loss(outputs, labels, parameters, inputs):
        return xent((outputs["logits"] * inputs["x"][:, :1]) @ parameters["head"], labels)

    def reference(p, inputs, labels):
        return loss({"logits": models.logits(p, inputs["x"])}, labels, p, inputs).mean()

    head, batches = {"head": normal(3, 7)}, [batch(0), batch(1, size=5), batch(2)]
    losses, expected = models.train_in_jax(reference, models.weights() | head, optax.adam(0.05), batches)
    trainer = suture.Trainer(classifier(), loss, optax.adam(0.05), loss_parameters=head)
    np.testing.assert_allclose([trainer.step(*each) for each in batches], losses, rtol=1e-5)
    assert_close(trainer.parameters, expected)
    np.testing.assert_allclose(trainer.evaluate(*batch()), reference(expected, *batch()), rtol=1e-4)
    assert list(trainer.to_model().initializers) == list(models.weights())
    with pytest.raises(suture.SutureError, match="Python function cannot be saved"):
        trainer.export_step(tmp_path / "step.onnx")


def test_a_python_loss_draws_the_same_numbers_forward_and_backward():
    def loss(outputs, labels, key):
        return (outputs["logits"] * jax.random.normal(key, (), np.float32)).sum() / 8

    trainer, inputs = suture.Trainer(classifier(), loss, optax.sgd(0.0)), batch()[0]
    total = models.logits(models.weights(), inputs["x"]).sum() / 8
    draws = []
    for _ in range(2):
        draws.append(trainer.step(inputs) / total)
        np.testing.assert_allclose(trainer.gradients["b2"], np.full(3, draws[-1]), rtol=1e-4)
    assert draws[0] != draws[1]


def test_the_saved_step_runs_in_onnxruntime(tmp_path):
    trainer = suture.Trainer(models.with_dropout_and_statistics(), optimizer=optax.sgd(0.1), dropout=False)
    inputs, labels = batch()
    trainer.step(inputs, labels)
    trainer.export_step(tmp_path / "step.onnx")
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    found = run_onnxruntime(tmp_path / "step.onnx", inputs | {"labels": labels})
    expected = {"loss": trainer.step(inputs, labels)}
    expected |= {f"{name}_grad": value for name, value in trainer.gradients.items()}
    assert_close(found, expected | {f"{name}_next": value for name, value in trainer.statistics.items()})


def test_the_loss_is_a_pass_too():
    inputs, labels = batch()
    model = suture.passes.Pipeline("loss{kind=cross_entropy},gradient{of=loss}").run(classifier())
    found = run_onnxruntime(model, inputs | {"labels": labels})
    expected = jax.grad(models.cross_entropy)(models.weights(), inputs, labels)
    assert_close({name: found[f"{name}_grad"] for name in expected}, expected)
