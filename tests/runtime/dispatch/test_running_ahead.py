"""Calls that return before they end, as on a GPU. On a CPU, a stand-in for the device tells what was waited for."""

import dataclasses
import gc
import json
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import suture
from suture.runtime.dispatch.executor import Executor
from suture.runtime.platforms import PLATFORMS
from tests.runtime.training.models import assert_identical, batch, classifier
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

TABLE, W = normal(6, 4), normal(4, 3)
LOOKUP = """g (int64[n] ids) => (float[n, 3] logits) {
    later = Add(ids, one) e = Gather(table, later) logits = MatMul(e, w)
}"""
# The index comes out of a product with a weight, so no host can know it.
COMPUTED = """g (float[n, 4] x) => (float[n, 4] logits) {
    h = MatMul(x, pick) index = Cast<to = 7>(h) e = Gather(table, index) logits = Add(e, x)
}"""
GOOD, BAD = {"x": np.ones((2, 4), "f")}, {"x": np.full((2, 4), 2, "f")}


@pytest.fixture(autouse=True)
def events(monkeypatch):
    """A launch ends only when the host waits for one of its results, however long ago it began."""
    monkeypatch.setitem(PLATFORMS, "cpu", dataclasses.replace(PLATFORMS["cpu"], runs_ahead=True))
    events, launches, launch, wait_for = [], [], Executor.launch, Executor.wait_for

    def slow_launch(self, *arguments, **options):
        launches.append(jax.tree.leaves(results := launch(self, *arguments, **options)))
        events.append(f"launch {len(launches)}")
        return results

    def slow_wait(self, array):
        ended = [number for number, results in enumerate(launches, 1) if any(each is array for each in results)]
        events.extend(f"end {number}" for number in ended)
        wait_for(self, array)

    monkeypatch.setattr(Executor, "launch", slow_launch)
    monkeypatch.setattr(Executor, "wait_for", slow_wait)
    return events


def lookup():
    return parse(LOOKUP, table=TABLE, w=W, one=np.int64(1))


def computed():
    return parse(COMPUTED, table=TABLE, pick=np.ones(4, "f"))


def test_each_step_is_launched_before_the_one_before_it_ends(events):
    trainer = suture.Trainer(classifier())
    for seed in range(3):
        trainer.step(*batch(seed))
    assert events == ["launch 1", "launch 2", "end 1", "launch 3", "end 2"]
    assert (trainer.step_count, trainer.last_report.step) == (3, 2)
    assert trainer.gradient_norm > 0 and events[-1] == "end 3"


def test_each_call_is_launched_before_the_one_before_it_ends(events):
    session = suture.compile(lookup())
    results = [session({"ids": np.array([k, 0])})["logits"] for k in range(3)]
    assert events == ["launch 1", "launch 2", "end 1", "launch 3", "end 2"]
    np.testing.assert_allclose(results[2], TABLE[[3, 1]] @ W, rtol=1e-5)


def test_fit_records_every_step_without_waiting_for_the_newest(events, tmp_path):
    def train(**options):
        trainer = suture.Trainer(classifier(), optimizer=optax.sgd(0.1), **options)
        suture.fit(trainer, data, batch_size=4, shuffle=False, metrics=tmp_path / "log", progress=False)
        return [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]

    data, plain = suture.Dataset(*batch(size=16)), suture.Trainer(classifier(), optimizer=optax.sgd(0.1))
    records = train()
    assert events[:5] == ["launch 1", "launch 2", "end 1", "launch 3", "end 2"]
    expected = [(float(plain.step(*each)), plain.gradient_norm) for each in data.batches(4)]
    assert [(each["loss"], each["gradient_norm"]) for each in records] == expected
    assert [each["step"] for each in train(accumulate=3)] == [1, 2, 3, 4]


def test_what_follows_from_host_inputs_raises_before_any_launch(events):
    trainer, session = suture.Trainer(lookup()), suture.compile(lookup())
    with pytest.raises(suture.SutureError, match="index 6 is out of range"):
        session({"ids": np.array([0, 5])})
    with pytest.raises(suture.SutureError, match="index 6 is out of range"):
        trainer.step({"ids": np.array([0, 5])}, np.array([0, 1]))
    with pytest.raises(suture.SutureError, match="label 3 is out of range"):
        trainer.step({"ids": np.array([0, 4])}, np.array([0, 3]))
    assert not events and trainer.step_count == 0


@pytest.mark.parametrize("then", ["step", "parameters", "export", "save_checkpoint"])
def test_what_only_the_device_knows_names_its_step_and_changes_no_weight(then, tmp_path):
    trainer, labels = suture.Trainer(computed(), optimizer=optax.sgd(0.1), trainable="table"), np.array([0, 1])
    reference = suture.Trainer(computed(), optimizer=optax.sgd(0.1), trainable="table")
    for each in (trainer, reference):
        each.step(GOOD, labels)
    assert np.isnan(trainer.step(BAD, labels))
    with pytest.raises(suture.SutureError, match=r"step 2 was skipped.*index 8 is out of range"):
        if then == "step":
            reference.step(GOOD, labels)
            trainer.step(GOOD, labels)
        else:
            getattr(trainer, then)(tmp_path / "saved")
    assert (tmp_path / "saved").exists() == (then in ("export", "save_checkpoint"))
    assert_identical(trainer.parameters, reference.parameters)
    assert trainer.skipped_steps == 1


def test_labels_on_the_device_are_checked_there():
    trainer = suture.Trainer(lookup())
    trainer.step({"ids": np.array([0, 4])}, jnp.array([0, 3]))
    with pytest.raises(suture.SutureError, match=r"step 1 was skipped.*label 3 is out of range"):
        trainer.wait()


def test_a_loss_that_is_not_finite_is_warned_of_by_the_next_step():
    trainer, (inputs, labels) = suture.Trainer(classifier()), batch()
    trainer.step({"x": inputs["x"] * np.float32("inf")}, labels)
    with pytest.warns(suture.TrainingWarning, match="step 1 was skipped.*not finite"):
        trainer.step(inputs, labels)


def test_a_bad_batch_never_joins_accumulated_gradients():
    trainer = suture.Trainer(computed(), trainable="table", accumulate=2)
    with pytest.raises(suture.SutureError, match="index 8 is out of range"):
        trainer.step(BAD, np.array([0, 1]))
    assert trainer.step_count == 0


def test_a_call_that_fails_late_gives_nan_and_raises_in_its_own_thread():
    session = suture.compile(computed())
    assert np.isnan(session(BAD)["logits"]).all()
    found = []
    other = threading.Thread(target=lambda: found.append(session.run(None, GOOD)[0]))
    other.start()
    other.join()
    np.testing.assert_allclose(found[0], TABLE[[4, 4]] + 1, rtol=1e-6)
    with pytest.raises(suture.SutureError, match=r"call 1, which had already returned.*index 8 is out of range"):
        session(GOOD)
    with pytest.raises(suture.SutureError, match=r"^the Gather node.*index 8 is out of range"):
        session.run(None, BAD)


def test_the_caller_may_overwrite_an_input_at_once(monkeypatch):
    fed, launch = [], Executor.launch
    monkeypatch.setattr(
        Executor, "launch", lambda self, *a, **k: fed.extend(jax.tree.leaves(a[2:])) or launch(self, *a, **k)
    )
    inputs, labels = batch()
    suture.Trainer(classifier()).step(inputs, labels)
    assert_same_outputs(suture.compile(classifier())(inputs), run_onnxruntime(classifier(), inputs), atol=1e-5)
    arrays = [array for array in fed if isinstance(array, np.ndarray)]
    assert arrays and not any(np.shares_memory(array, own) for array in arrays for own in (inputs["x"], labels))


def test_a_dropped_trainer_frees_its_weights_with_a_step_in_flight():
    trainer = suture.Trainer(classifier())
    for seed in range(2):
        trainer.step(*batch(seed))
    gc.collect()
    gc.disable()
    try:
        engine = weakref.ref(trainer._engine)
        del trainer
        assert engine() is None
    finally:
        gc.enable()


def test_a_step_that_fails_late_is_named_and_saved(tmp_path):
    data = suture.Dataset({"x": np.concatenate([GOOD["x"], BAD["x"], GOOD["x"], GOOD["x"]])}, np.zeros(8, int))
    trainer = suture.Trainer(computed(), trainable="table")
    with pytest.raises(suture.SutureError, match="in the rows 2, 3: step 2 was skipped"):
        suture.fit(trainer, data, batch_size=2, shuffle=False, checkpoint=tmp_path, metrics=tmp_path / "log")
    assert [json.loads(line)["step"] for line in (tmp_path / "log").read_text().splitlines()] == [1, 2, 3]
    assert trainer.load_checkpoint(tmp_path)["result"]["skipped_steps"] == 1


def test_a_batch_that_the_host_refuses_is_named_while_the_one_before_it_runs():
    data = suture.Dataset({"ids": np.array([0, 1, 2, 3, 4, 5, 0, 1])}, np.zeros(8, int))
    with pytest.raises(suture.SutureError, match=r"in the rows 4, 5: .* index 6 is out of range"):
        suture.fit(suture.Trainer(lookup()), data, batch_size=2, shuffle=False, progress=False)
