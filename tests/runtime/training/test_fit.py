import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest

import suture
from suture.passes import Loss
from tests.runtime.training.models import assert_identical, batch, classifier
from tests.support import normal, parse


def changed(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def tagger(lookup="Gather(table, ids)", **more):
    text = f"g (int64[n, t] ids) => (float[n, t, 3] logits) {{ e = {lookup}\n logits = MatMul(e, w) }}"
    return parse(text, table=normal(10, 4), w=normal(4, 3), **more)


OWN_LOSS = parse(
    """own (float[n, 4] x, int64[n] y) => (float loss) {
        logits = MatMul(x, w)
        loss = SoftmaxCrossEntropyLoss<ignore_index = -1>(logits, y)
    }""",
    w=normal(4, 3),
)
X, Y = batch(size=20)
IDS, TAGS, TARGETS = np.arange(100).reshape(20, 5) % 10, np.arange(100).reshape(20, 5) % 3, np.zeros((20, 3))


@pytest.mark.parametrize(
    ("model", "loss", "inputs", "labels", "message"),
    [
        (classifier(), Loss(), X, changed(Y, 17, -1), "row 17: labels 'labels': expected a class from 0 to 2, or -100"),
        (classifier(), "mse", X, changed(TARGETS, (13, 2), np.nan), "row 13: .* expected a finite number; found nan"),
        (classifier(), "binary_cross_entropy", X, changed(TARGETS, (19, 0), 2), ".*0 to 1, found 2.0 in row 19"),
        (classifier(), Loss(), {"x": changed(X["x"], (11, 3), np.nan)}, Y, "row 11: input 'x' is not finite"),
        (classifier(batch=8), Loss(), X, Y, "the last batch has 4 of the 20 rows: .* fixed at 8"),
        (tagger(), Loss(), {"ids": changed(IDS, (18, 4), 10)}, TAGS, "row 18: input 'ids': .* below 10, into 'table'"),
        (OWN_LOSS, "loss", X, changed(Y, 9, -100), "row 9: input 'y': expected a class from 0 to 2, or -1; found -100"),
    ],
)
def test_bad_data_is_named_before_the_first_step(model, loss, inputs, labels, message):
    trainer = suture.Trainer(model, loss)
    with pytest.raises(suture.SutureError, match=f"^mine.npz: {message}"):
        suture.fit(trainer, suture.Dataset(inputs, labels, "mine.npz"), shuffle=False, progress=False)
    assert trainer.step_count == 0


def test_values_that_the_model_expects_pass_the_check():
    imputing = parse(
        """g (float[n, 4] x) => (float[n, 3] logits) {
            missing = IsNaN(x)
            filled = Where(missing, zero, x)
            logits = MatMul(filled, w)
        }""",
        zero=np.float32(0),
        w=normal(4, 3),
    )
    data = suture.Dataset({"x": changed(X["x"], (3, 3), np.nan)}, changed(Y, 5, -100))
    assert suture.fit(suture.Trainer(imputing), data, batch_size=20, progress=False)["skipped_steps"] == 0


def test_a_run_that_fails_is_saved_and_goes_on_with_mended_data(tmp_path):
    def run(ids, name):
        model = tagger("Add(ids, one)\n found = Gather(table, e)\n", one=np.array(1))
        model.graph.node[-1].input[0] = "found"
        trainer = suture.Trainer(model, optimizer=optax.adam(0.1))
        data = suture.Dataset({"ids": ids}, TAGS)
        suture.fit(trainer, data, batch_size=4, shuffle=False, checkpoint=tmp_path / name, progress=False)
        return trainer.parameters

    with pytest.raises(suture.SutureError, match="the data: in the rows 12, 13, 14, 15: ") as caught:
        run(changed(IDS % 9, (14, 0), 9), "broken")
    assert "saved at step 3" in caught.value.__notes__[0]
    assert_identical(run(IDS % 9, "broken"), run(IDS % 9, "whole"))


@pytest.mark.filterwarnings("ignore::suture.TrainingWarning")
@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(rate, tmp_path):
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.01, {12: rate * 100}))
    trainer = suture.Trainer(classifier(), optimizer=optimizer)
    with pytest.raises(suture.SutureError, match="has diverged"):
        suture.fit(trainer, suture.Dataset(X, Y), batch_size=4, epochs=50, checkpoint=tmp_path, checkpoint_every=5)
    assert trainer.step_count < 20
    trainer.load_checkpoint(tmp_path)
    assert trainer.step_count == 10
    assert trainer.evaluate(X, Y) < 3


@pytest.mark.filterwarnings("ignore::suture.TrainingWarning")
@pytest.mark.slow
def test_bad_batches_are_no_divergence_unless_all_are():
    x, trainer = X["x"], suture.Trainer(classifier("Log(h)", b1=np.full(8, 9, np.float32)))
    data = suture.Dataset({"x": np.concatenate([x[:8], 100 * x[8:]])}, Y)  # a large row has a zero before the Log
    assert suture.fit(trainer, data, batch_size=2, shuffle=False, progress=False)["skipped_steps"] == 6
    for epochs, steps in ((1, 16), (100, 50)):
        with pytest.raises(suture.SutureError, match="skipped up to step"):
            stuck = suture.Trainer(classifier("Log(h)"))
            suture.fit(stuck, suture.Dataset({"x": np.tile(x, (8, 1))}, np.tile(Y, 8)), batch_size=10, epochs=epochs)
        assert steps <= stuck.step_count <= steps + 1


@pytest.mark.parametrize("shared", ["checkpoint", "metrics"])
def test_a_second_run_on_the_same_files_is_refused(shared, tmp_path):
    has_begun, may_end = threading.Event(), threading.Event()

    def evaluate():
        has_begun.set()
        return {"waited": may_end.wait(60)}

    def run(**options):
        return suture.fit(suture.Trainer(classifier()), suture.Dataset(X, Y), **{shared: tmp_path / "run"}, **options)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, batch_size=20, evaluate=evaluate)
        try:
            assert has_begun.wait(60)
            with pytest.raises(suture.SutureError, match="another run is writing"):
                run(batch_size=20)
            if shared == "checkpoint":
                with pytest.raises(suture.SutureError, match="another run is writing"):
                    suture.Trainer(classifier()).save_checkpoint(tmp_path / "run")
        finally:
            may_end.set()
    assert first.result()["eval_waited"] == 1
    assert not list(tmp_path.rglob("*.lock"))
