import os
import signal
import warnings

import jax
import numpy as np
import optax
import pytest

import suture
from suture import TrainingWarning
from tests.runtime.training import models
from tests.runtime.training.models import assert_close, assert_identical, batch, classifier
from tests.support import normal, parse, run_onnxruntime

OPTIMIZERS = {
    "adamw": optax.adamw(1e-2, weight_decay=0.1, mask=lambda p: {name: name[0] == "w" for name in p}),
    "clipped": optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(optax.linear_schedule(0.5, 0, 5), momentum=0.9)),
    "injected": optax.inject_hyperparams(optax.lion)(learning_rate=1e-2),
    "schedule_free": optax.contrib.schedule_free_adamw(1e-2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_follows_a_plain_jax_loop_in_one_executable(name):
    batches = [batch(seed) for seed in range(5)]
    losses, expected = models.train_in_jax(models.cross_entropy, models.weights(), OPTIMIZERS[name], batches)
    trainer = suture.Trainer(classifier(), loss="cross_entropy", optimizer=OPTIMIZERS[name], trainable=["*"])
    np.testing.assert_allclose([trainer.step(*each) for each in batches], losses, rtol=1e-5)
    assert_close(trainer.parameters, expected)
    assert (trainer.compile_count, trainer.step_count) == (1, 5)
    assert not jax.config.jax_enable_x64


def test_updates_in_place_until_something_is_read():
    trainer = suture.Trainer(classifier(), optimizer=optax.adam(0.1))
    trainer.step(*batch())

    def addresses():
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves((trainer._engine.state, trainer._engine.gradients))]

    before = addresses()
    trainer.step(*batch())
    assert addresses() == before
    held = trainer.parameters, trainer.gradients, trainer.optimizer_state
    copies = jax.tree.map(lambda x: np.array(x.copy()), held)
    trainer.step(*batch())
    trainer.step(*batch())
    assert_identical(held, copies)
    assert not np.array_equal(trainer.parameters["w1"], held[0]["w1"])


def test_gradients_can_be_read_before_and_after_a_step():
    expected = jax.grad(models.cross_entropy)(models.weights(), *batch())
    trainer = suture.Trainer(classifier(), optimizer=optax.sgd(0.1))
    assert trainer.gradients == {}
    assert_close(trainer.compute_gradients(*batch()), expected)
    assert_identical(trainer.parameters, models.weights())
    trainer.step(*batch())
    assert_close(trainer.gradients, expected)
    assert trainer.gradient_norm == pytest.approx(float(optax.tree.norm(expected)), rel=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_step_changes_nothing(accumulate):
    trainer = suture.Trainer(models.with_dropout_and_statistics(), optimizer=optax.adamw(0.1), accumulate=accumulate)
    inputs, labels = batch()
    for _ in range(2):
        trainer.step(inputs, labels)
    before = trainer.parameters, trainer.optimizer_state, trainer.statistics
    for bad in (3, -1):
        with pytest.raises(suture.SutureError, match=str(bad)):
            trainer.step(inputs, np.where(np.arange(8) == 5, bad, labels))
    with pytest.warns(TrainingWarning, match="skipped.*not finite"):
        for _ in range(accumulate):
            trainer.step({"x": inputs["x"] * np.float32("inf")}, labels)
        trainer.wait()
    assert_identical((trainer.parameters, trainer.optimizer_state, trainer.statistics), before)
    assert trainer.skipped_steps == 1
    assert np.isfinite(trainer.step(inputs, labels))


def test_a_finite_loss_with_an_infinite_gradient_is_skipped():
    trainer = suture.Trainer(classifier(), lambda out, _: jax.numpy.sqrt(out["logits"] - out["logits"][:1]).clip(0)[0])
    with pytest.warns(TrainingWarning, match="a gradient is not finite"):
        assert trainer.step(batch()[0]) == 0
        trainer.wait()
    assert_identical(trainer.parameters, models.weights())


def test_a_parameter_that_the_loss_never_reads(tmp_path):
    model = parse(
        """two (float[n, 4] x) => (float[n, 3] logits, float[n, 2] other) {
            logits = MatMul(x, used)
            other = MatMul(x, aside)
        }""",
        used=normal(4, 3),
        aside=normal(4, 2),
        orphan=normal(5),
    )
    for loss in ("cross_entropy", lambda outputs, labels: outputs["logits"].sum() / len(outputs["other"])):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = suture.Trainer(model, loss, optax.adamw(0.1, weight_decay=0.5))
            for size in (8, 3):
                trainer.step(*batch(size=size))
        if callable(loss):
            assert_close({"x": trainer.gradients["used"][:, 0]}, {"x": batch(size=3)[0]["x"].mean(0)})
        assert [str(w.message) for w in caught] == [
            "the loss does not depend on 'aside', 'orphan', which will not change"
        ]
        trainer.export(tmp_path / "tuned.onnx")
        saved = suture.load(tmp_path / "tuned.onnx").initializers
        assert_identical([saved["aside"].values, saved["orphan"].values], [normal(4, 2), normal(5)])
        assert not np.array_equal(saved["used"].values, normal(4, 3))


def test_accumulated_batches_equal_one_large_batch():
    inputs, labels = batch(size=12)
    labels[[0, 1, 2, 3, 5]] = -100  # the first batch has no label left, and the others have unequal numbers
    whole = suture.Trainer(classifier(), optimizer=optax.sgd(0.5, momentum=0.9))
    parts = suture.Trainer(classifier(), optimizer=optax.sgd(0.5, momentum=0.9), accumulate=3)
    for _ in range(2):
        whole.step(inputs, labels)
        before = parts.parameters
        for start in (0, 4, 8):
            assert_identical(parts.parameters, before)
            parts.step({"x": inputs["x"][start : start + 4]}, labels[start : start + 4])
    assert_close(parts.parameters, whole.parameters)


def test_a_model_fixed_at_batch_one_takes_eight_examples():
    model = classifier("Reshape(h, row)", batch=1, row=np.array([1, -1]))
    inputs, labels = batch()
    value, expected = jax.value_and_grad(models.cross_entropy)(models.weights(), inputs, labels)
    trainer = suture.Trainer(model, optimizer=optax.sgd(1.0))
    np.testing.assert_allclose(trainer.predict(inputs)["logits"], models.logits(models.weights(), inputs["x"]), 1e-4)
    assert trainer.step(inputs, labels) == pytest.approx(float(value), rel=1e-5)
    assert_close(trainer.parameters, {name: models.weights()[name] - expected[name] for name in expected})
    with pytest.raises(suture.SutureError, match="fixed at 4: expected a multiple of that, found 6"):
        suture.Trainer(classifier(batch=4)).step(*batch(size=6))


def test_a_graph_with_a_data_dependent_shape_trains():
    model = parse(
        """picky (float[n, 4] x, bool[n] keep) => (float[m, 3] logits) {
            y = MatMul(x, w)
            found = NonZero(keep)
            rows = Transpose(found)
            logits = GatherND(y, rows)
        }""",
        w=normal(4, 3),
    )
    batches = [({**batch(k)[0], "keep": np.arange(8) < k}, batch(k)[1][:k]) for k in (3, 5, 3)]

    def loss(p, inputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(inputs["x"][: len(labels)] @ p["w"], labels).mean()

    losses, expected = models.train_in_jax(loss, {"w": normal(4, 3)}, optax.adam(0.1), batches)
    trainer = suture.Trainer(model, optimizer=optax.adam(0.1))
    np.testing.assert_allclose([trainer.step(*each) for each in batches], losses, rtol=1e-5)
    assert_close(trainer.parameters, expected)


def test_repeated_indices_give_the_same_bits():
    model = parse(
        "embed (int64[n] ids) => (float[n, 16] y) { y = Gather(table, ids) }",
        table=normal(10, 16),
    )
    ids = np.random.default_rng(0).integers(0, 10, 8192)

    def run():
        trainer = suture.Trainer(model, "mse", optax.adam(0.01), deterministic=True)
        return [trainer.step({"ids": ids}, normal(8192, 16)) for _ in range(10)], trainer.parameters

    first = run()
    assert_identical(run(), first)
    assert first[0][-1] < first[0][0]


def test_ctrl_c_during_a_step_leaves_a_whole_state():
    def loss(outputs, labels):
        jax.debug.callback(lambda: interrupts and os.kill(os.getpid(), interrupts.pop()))
        return optax.softmax_cross_entropy_with_integer_labels(outputs["logits"], labels)

    interrupts = [signal.SIGINT]
    trainer = suture.Trainer(classifier(), loss, optax.sgd(0.1))
    with pytest.raises(KeyboardInterrupt):
        trainer.step(*batch())
    trainer.step(*batch())
    _, expected = models.train_in_jax(models.cross_entropy, models.weights(), optax.sgd(0.1), [batch()] * 2)
    assert_close(trainer.parameters, expected)


def test_prediction_and_evaluation_use_the_current_weights():
    trainer = suture.Trainer(classifier(), optimizer=optax.sgd(0.3), frozen="b2")
    trainer.step(*batch())
    trainer.set_parameters({"b1": np.ones(8, np.float32)})
    current = models.weights() | trainer.parameters
    assert (current["b1"] == 1).all()
    inputs, labels = batch(1)
    np.testing.assert_allclose(trainer.evaluate(inputs, labels), models.cross_entropy(current, inputs, labels), 1e-5)
    assert_close(trainer.predict(inputs), run_onnxruntime(trainer.to_model(), inputs))
    assert_close(trainer.predict(inputs), {"logits": models.logits(current, inputs["x"])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "cross_entrop"}, "Did you mean 'cross_entropy'"),
        ({"optimizer": optax.adam}, "must be one from Optax"),
        ({"trainable": ["w3"]}, "no parameter matches 'w3'"),
        ({"frozen": "*"}, "nothing is left to train"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"precision": "half"}, "precision must be"),
        ({"shard": "*"}, "needs a mesh"),
        ({"pipeline": "share-initializers"}, "cannot run after share-initializers"),
        ({"loss": lambda outputs: 0}, r"must take \(outputs, labels\)"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(suture.SutureError, match=message):
        suture.Trainer(classifier(), **options)


def test_recomputation_streams_and_dumps_leave_the_result_alone(tmp_path):
    options = {"recompute": True, "pipeline": "simplify,assign-streams", "dump_dir": tmp_path}
    trainer = suture.Trainer(classifier(), **options)
    trainer.step(*batch())
    assert_close(trainer.gradients, jax.grad(models.cross_entropy)(models.weights(), *batch()))
    stages = [path.stem.partition("-")[2] for path in sorted(tmp_path.glob("tuned-00/*.onnx"))]
    assert stages[stages.index("gradient") :][:3] == ["gradient", "recompute", "assign-streams"]
