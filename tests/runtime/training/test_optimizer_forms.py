"""Each optimizer against the loop that Optax's manual gives for it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import suture
from tests.runtime.training import models
from tests.runtime.training.models import assert_close, assert_identical, batch, classifier
from tests.support import run_onnxruntime

ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.05))
INPUTS, LABELS = batch()


def loss(weights):
    return models.cross_entropy(weights, INPUTS, LABELS)


def looped(optimizer, steps, extras=lambda weights: {}, wrap=lambda weights: weights):
    weights = wrap(jax.tree.map(jnp.asarray, models.weights()))
    state = optimizer.init(weights)

    @jax.jit
    def step(weights, state):
        gradients = jax.grad(loss)(getattr(weights, "fast", weights))
        changes, state = optimizer.update(gradients, state, weights, **extras(weights))
        return optax.apply_updates(weights, changes), state

    for _ in range(steps):
        weights, state = step(weights, state)
    return weights, state


def trained(optimizer, steps):
    trainer = suture.Trainer(classifier(), optimizer=optimizer)
    for _ in range(steps):
        trainer.step(INPUTS, LABELS)
    return trainer


def exported(trainer):
    return {name: tensor.values for name, tensor in trainer.to_model().initializers.items()}


def searching(weights):
    return {"value": loss(weights), "grad": jax.grad(loss)(weights), "value_fn": loss}


@pytest.mark.parametrize(
    ("optimizer", "extras"),
    [
        (optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9)), searching),
        (optax.lbfgs(), searching),
        (contrib.sophia(0.05), lambda _: {"obj_fn": loss}),
        (contrib.sam(optax.sgd(0.1), ASCENT, opaque_mode=True), lambda _: {"grad_fn": lambda w, _: jax.grad(loss)(w)}),
    ],
)
@pytest.mark.slow
def test_optimizers_that_compute_the_loss_again(optimizer, extras):
    assert_close(exported(trained(optimizer, 3)), looped(optimizer, 3, extras)[0], 1e-4)
    trainer = suture.Trainer(classifier(), optimizer=optimizer, accumulate=2)
    with pytest.raises(suture.SutureError, match="computes the loss again"):
        for _ in range(2):
            trainer.step(INPUTS, LABELS)


def schedule_free():
    optimizer = optax.chain(optax.clip(1), contrib.schedule_free_adamw(0.1))
    weights, state = looped(optimizer, 5)
    return optimizer, contrib.schedule_free_eval_params(state[1], weights)


def lookahead():
    optimizer = optax.lookahead(optax.adam(0.1), 2, 0.5)
    return optimizer, looped(optimizer, 5, wrap=optax.LookaheadParams.init_synced)[0].slow


def sam():
    optimizer = contrib.sam(optax.sgd(0.1), ASCENT)
    return optimizer, looped(optimizer, 4)[0]  # the fifth step only climbs


@pytest.mark.parametrize(
    "case", [schedule_free, *(pytest.param(each, marks=pytest.mark.slow) for each in (lookahead, sam))]
)
def test_the_result_is_evaluated_and_exported_not_the_point_of_the_gradients(case, tmp_path):
    optimizer, expected = case()
    trainer = trained(optimizer, 5)
    assert_close(exported(trainer), expected, 1e-4)
    assert np.abs(trainer.parameters["w2"] - expected["w2"]).max() > 1e-3
    np.testing.assert_allclose(trainer.evaluate(INPUTS, LABELS), loss(expected), rtol=1e-4)
    assert_close(trainer.predict(INPUTS), run_onnxruntime(trainer.to_model(), INPUTS))

    trainer.save_checkpoint(tmp_path)
    before = exported(trainer)
    trainer.set_parameters(models.weights())
    assert_close(exported(trainer), models.weights())
    trainer.load_checkpoint(tmp_path)
    assert_identical(exported(trainer), before)


def test_one_that_needs_each_examples_gradient_is_refused():
    with pytest.raises(suture.SutureError, match="gradient of each example"):
        suture.Trainer(classifier(), optimizer=contrib.dpsgd(0.1, 1.0, 1.0, 0))
