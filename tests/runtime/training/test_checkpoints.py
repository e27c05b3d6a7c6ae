import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import suture
from suture.passes import LoRA
from tests.runtime.training import models
from tests.runtime.training.models import assert_identical, batch, classifier
from tests.support import normal, parse

NOISY = optax.chain(
    optax.add_noise(0.01, 0.5, key=jax.random.key(0)),
    optax.adamw(optax.cosine_decay_schedule(0.05, 8), mu_dtype="bfloat16"),
)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "precision": "float16"}])
def test_a_resumed_run_has_the_same_bits(options, tmp_path):
    unbroken, resumed = (
        suture.Trainer(models.with_dropout_and_statistics(), optimizer=NOISY, seed=seed, **options) for seed in (7, 0)
    )
    for seed in range(3):
        unbroken.step(*batch(seed))
    unbroken.save_checkpoint(tmp_path / "ckpt", extra={"position": 3})
    assert [path.name for path in (tmp_path / "ckpt").iterdir()] == ["checkpoint.safetensors"]
    assert resumed.load_checkpoint(tmp_path / "ckpt") == {"position": 3}

    def rest(trainer):
        return [trainer.step(*batch(seed)) for seed in range(3, 6)], trainer.parameters, trainer.statistics

    assert_identical(rest(resumed), rest(unbroken))
    assert resumed.step_count == 6


def test_a_resumed_run_pads_ragged_batches_as_before(tmp_path):
    unbroken, resumed = (suture.Trainer(classifier(hidden=64), optimizer=optax.sgd(0.1)) for _ in range(2))
    for size in (9, 10, 11):
        unbroken.step(*batch(size=size))
    unbroken.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for size in (12, 13, 9):
        assert_identical(resumed.step(*batch(size=size)), unbroken.step(*batch(size=size)))
    assert_identical(resumed.parameters, unbroken.parameters)
    assert resumed.compile_count == 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    suture.save(suture.load(classifier()), folder / "first.onnx")
    suture.Trainer(folder / "first.onnx", frozen="b2").save_checkpoint(folder / "ckpt")
    return folder / "ckpt"


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (
            classifier(hidden=5),
            {"frozen": "b2"},
            r"'first\.onnx'.*'classifier'.*'w1' has the shape \[4, 8\], not \[4, 5\]",
        ),
        (classifier("Tanh(h)"), {"frozen": "b2"}, "the graphs differ"),
        (classifier(seed=1), {"frozen": "b2"}, "the frozen 'b2' had other values"),
        (classifier(w1=normal(4, 8, seed=1)), {"frozen": "b2"}, "its run began with other values of 'w1'$"),
        (classifier(), {}, "it lacks 'b2'"),
        (classifier(), {"frozen": "b2", "optimizer": optax.sgd(0.1)}, "another optimizer"),
        (parse("other (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(4, 3)), {}, "'other'"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused(saved, model, options, reason):
    trainer = suture.Trainer(model, **options)
    before = trainer.parameters
    with pytest.raises(suture.SutureError, match=reason):
        trainer.load_checkpoint(saved)
    assert_identical(trainer.parameters, before)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ((classifier(), LoRA(rank=2, alpha=2)), (classifier(), LoRA(rank=2, alpha=64)), "alpha / rank was 1, not 32"),
        ((classifier(), LoRA(rank=2)), (classifier(seed=1), LoRA(rank=2)), "the frozen 'b1', 'b2', 'w1', 'w2'"),
        ((classifier("Elu<alpha = 0.1>(a)"), None), (classifier("Elu<alpha = 0.2>(a)"), None), "an attribute"),
    ],
)
def test_a_checkpoint_belongs_to_its_adapters_and_attributes(first, second, reason, tmp_path):
    suture.Trainer(first[0], lora=first[1]).save_checkpoint(tmp_path, "mine")
    assert suture.Trainer(first[0], lora=first[1]).load_checkpoint(tmp_path) == "mine"
    with pytest.raises(suture.SutureError, match=reason):
        suture.Trainer(second[0], lora=second[1]).load_checkpoint(tmp_path)


def test_unreadable_checkpoints(saved, tmp_path):
    trainer, file = suture.Trainer(classifier(), frozen="b2"), tmp_path / "checkpoint.safetensors"
    newer = {"suture.checkpoint": json.dumps({"version": 3})}
    for content, message in [
        (None, "no checkpoint at"),
        ((saved / file.name).read_bytes()[:-9], "cannot read the checkpoint"),
        (safetensors.numpy.save({"w": np.ones(1)}), "not a Suture checkpoint"),
        (safetensors.numpy.save({}, newer), "format version 3; this Suture reads up to 2"),
    ]:
        if content:
            file.write_bytes(content)
        with pytest.raises(suture.SutureError, match=message):
            trainer.load_checkpoint(tmp_path)


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch):
    trainer = suture.Trainer(classifier())
    trainer.save_checkpoint(tmp_path, "earlier")

    def fill_the_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(suture.SutureError, match="No space left"):
        trainer.save_checkpoint(tmp_path, "later")
    assert trainer.load_checkpoint(tmp_path) == "earlier"
    assert len(list(tmp_path.iterdir())) == 1
