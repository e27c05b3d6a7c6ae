import numpy as np
import optax
import pytest

import suture
from suture.lowering.kernels.cpu import one_pass
from tests.passes.cpu.processors import needs_kernels
from tests.runtime.training import models

pytestmark = needs_kernels
HIDDEN = 5003  # two tasks, and no whole number of vectors
OPTIMIZERS = {
    "adamw": (optax.adamw(optax.linear_schedule(1e-3, 0, 9), weight_decay=0.1), True),
    "clipped momentum": (optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.01, 0.9, nesterov=True)), True),
    "lamb, which reads a norm between the moments and the weight": (optax.lamb(1e-3), False),
}
SLOW = {
    "masked": optax.multi_transform({0: optax.adam(1e-3), 1: optax.sgd(1e-3)}, {"w1": 0, "w2": 1, "b1": 1, "b2": 0}),
    "averaged": optax.chain(optax.adam(1e-3), optax.ema(0.9)),
    **{name: getattr(optax, name)(1e-3) for name in ("adabelief", "adafactor", "adamax", "amsgrad", "nadam", "radam")},
}


@pytest.fixture(autouse=True)
def small_arrays_too(monkeypatch):
    monkeypatch.setattr(one_pass, "MIN_SIZE", 100)
    monkeypatch.setattr(one_pass, "MIN_STATE_SIZE", 0)


@pytest.mark.parametrize(
    ("optimizer", "needs_kernel"),
    [
        *(pytest.param(*each, id=name) for name, each in OPTIMIZERS.items()),
        *(pytest.param(each, False, id=name, marks=pytest.mark.slow) for name, each in SLOW.items()),
    ],
)
def test_it_trains_as_optax_does(optimizer, needs_kernel, tmp_path):
    batches = [models.batch(seed) for seed in range(3)]
    trainer = suture.Trainer(models.classifier(hidden=HIDDEN), optimizer=optimizer, device="cpu", dump_dir=tmp_path)
    before = trainer.parameters
    for batch in batches:
        trainer.step(*batch)
    _, expected = models.train_in_jax(models.cross_entropy, start := models.weights(HIDDEN), optimizer, batches)
    for name, found in trainer.parameters.items():
        np.testing.assert_array_equal(before[name], start[name])
        assert np.linalg.norm(found - expected[name]) < 1e-3 * np.linalg.norm(expected[name] - start[name])
    assert not needs_kernel or "suture_elementwise" in (tmp_path / "executable-00.optimized.hlo").read_text()


def test_a_step_that_is_not_finite_changes_nothing():
    trainer, (inputs, labels) = suture.Trainer(models.classifier(hidden=HIDDEN), device="cpu"), models.batch()
    with pytest.warns(suture.TrainingWarning, match="skipped"):
        trainer.step({"x": inputs["x"] * np.nan}, labels)
    np.testing.assert_array_equal(trainer.parameters["w1"], models.weights(HIDDEN)["w1"])
