"""What a GPU does to weights in 16 bits. The CPU runs it here, unless there is a GPU."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import suture
from suture.graph.processor import Processor
from suture.lowering.kernels.cpu import products
from suture.passes import prepare_weights
from suture.runtime.platforms import PLATFORMS
from tests.support import normal, parse, relative_error, run_onnxruntime

TEXT = """g (float[n, 16] x) => (float[n, 16] logits) {
    flipped = Transpose(wq) pq = MatMul(x, flipped) q = Add(pq, bq)
    early = Tanh(q)
    turned = Transpose(wk) pk = MatMul(x, turned) k = Add(bk, pk)
    gate = MatMul(x, wg) up = MatMul(x, wu)
    both = Mul(gate, up) down = MatMul(both, wd)
    mixed = Mul(early, k) logits = Add(mixed, down)
}"""
SHAPES = {"wq": (16, 16), "wk": (16, 16), "bq": (16,), "bk": (16,), "wg": (16, 8), "wu": (16, 8), "wd": (8, 16)}
WEIGHTS = {name: normal(*shape, seed=k) / 4 for k, (name, shape) in enumerate(SHAPES.items())}
FEED, LABELS = {"x": normal(6, 16)}, np.arange(6)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(PLATFORMS, "cpu", dataclasses.replace(PLATFORMS["gpu"], runs_ahead=False))
    monkeypatch.setattr(products, "host_processor", lambda: Processor(frozenset({"bf16"})))
    monkeypatch.setattr(prepare_weights, "_MIN_TRAINED_SIZE", 17)


def model(**changed):
    return parse(TEXT, **(WEIGHTS | changed))


def test_a_session_holds_16_bits_converts_nothing_and_swaps(tmp_path):
    before = suture.weight_memory().held_bytes
    session = suture.compile(model(), precision="bfloat16", dump_dir=tmp_path)
    assert relative_error(session(FEED)["logits"], run_onnxruntime(model(), FEED)["logits"]) < 2e-2
    assert suture.weight_memory().held_bytes - before < 0.7 * sum(w.nbytes for w in WEIGHTS.values())
    module = (tmp_path / "executable-00.stablehlo.mlir").read_text()
    assert module.count("stablehlo.dot_general") == 3 and "16x16xf32" not in module and "concatenate" not in module
    session.update_initializers({"wu": 3 * WEIGHTS["wu"], "wk": -WEIGHTS["wk"]})
    expected = run_onnxruntime(model(wu=3 * WEIGHTS["wu"], wk=-WEIGHTS["wk"]), FEED)["logits"]
    assert relative_error(session(FEED)["logits"], expected) < 2e-2
    np.testing.assert_array_equal(session.initializers["wq"], WEIGHTS["wq"], strict=True)


def test_a_swap_needs_no_compile():
    session = suture.compile(model(), precision="bfloat16")
    for scale in (1, 2, 3):
        session.update_initializers({"wq": scale * WEIGHTS["wq"]})
        expected = run_onnxruntime(model(wq=scale * WEIGHTS["wq"]), FEED)["logits"]
        assert relative_error(session(FEED)["logits"], expected) < 2e-2
    assert session.compile_count == 1


@pytest.mark.parametrize("options", [{}, {"frozen": ["wk", "wg", "wu"]}, {"accumulate": 2}], ids=str)
@pytest.mark.slow
def test_steps_read_the_copies_that_the_last_update_wrote(options, tmp_path):
    def train(**more):
        trainer, losses = suture.Trainer(model(), optimizer=optax.sgd(0.5), **options, **more), []
        for step in range(6):
            losses += [trainer.step(FEED, LABELS), *([trainer.evaluate(FEED, LABELS)] if step == 1 else [])]
            if step == 2:
                trainer.save_checkpoint(tmp_path)
                trainer.set_parameters({"wq": -WEIGHTS["wq"]})
            elif step == 4:
                trainer.load_checkpoint(tmp_path)
        return np.array(losses), jax.device_get(trainer.parameters)

    (losses, found), (expected_losses, expected) = train(precision="bfloat16"), train()
    np.testing.assert_allclose(losses, expected_losses, rtol=2e-2)
    assert max(relative_error(found[name] - WEIGHTS[name], expected[name] - WEIGHTS[name]) for name in found) < 5e-2
