"""Release 0.1.0 wrote each checkpoint after three steps, with the losses of its next six as `extra`."""

import warnings
from pathlib import Path

import numpy as np
import optax
import pytest

import suture
from tests.support import normal, parse


def model(inputs, body):
    text = f"g (float[n, 4] x{inputs}) => (float[] y) {{ h = MatMul(x, w)\n {body} }}"
    return parse(text, w=normal(4, 3))


CASES = {
    "softmax": (model("", "y = Softmax(h)"), "cross_entropy"),
    "own_loss": (model(", int64[n] labels", "y = SoftmaxCrossEntropyLoss<ignore_index = -100>(h, labels)"), "y"),
    "quantized": (
        model("", "q, s, z = DynamicQuantizeLinear(h)\n d = DequantizeLinear(q, s, z)\n y = Add(d, h)"),
        "cross_entropy",
    ),
}


def batch(step):
    return {"x": normal(8, 4, seed=step)}, np.where(np.arange(8) < 1 + step % 2 * 7, np.arange(8) % 3, -100)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "softmax")) for name in CASES])
def test_an_old_run_goes_on_with_its_old_loss_through_new_checkpoints(name, tmp_path):
    trainer, again = (suture.Trainer(*CASES[name], optax.adam(0.1), accumulate=2) for _ in range(2))
    trainer.save_checkpoint(tmp_path / "new")
    todays = trainer.compute_gradients(*batch(1))["w"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = trainer.load_checkpoint(Path(__file__).with_name("format_1_losses") / f"{name}.safetensors")
    assert any("probabilities for logits" in str(each.message) for each in caught) == (name == "softmax")
    losses = [trainer.step(*batch(step)) for step in (3, 4)]
    trainer.save_checkpoint(tmp_path / "old")
    with warnings.catch_warnings(action="ignore"):
        again.load_checkpoint(tmp_path / "old")
    losses += [again.step(*batch(step)) for step in range(5, 9)]
    np.testing.assert_allclose(losses, expected, rtol=1e-5)

    again.load_checkpoint(tmp_path / "new")
    np.testing.assert_array_equal(again.compute_gradients(*batch(1))["w"], todays)
