import functools
import json
import logging
from pathlib import Path

import numpy as np
import onnx
import optax
import pytest

import suture
from suture.passes import Head, LoRA, Loss
from suture.runtime.weights.adapters import with_adapter
from tests.runtime.training import decoders
from tests.runtime.training.decoders import batch, built, exported, next_token_loss, whole_feed
from tests.support import run_onnxruntime

QV = LoRA(["q_proj", "v_proj"], rank=2, alpha=4)


def assert_branches_agree(tuned):
    """A token after a past gets the logits that it has in the whole sequence."""
    row = batch((6,))
    cache = run_onnxruntime(tuned, whole_feed(tuned, {name: array[:, :-1] for name, array in row.items()}))
    later = run_onnxruntime(tuned, whole_feed(tuned, row | {"input_ids": row["input_ids"][:, -1:]}, cache))
    np.testing.assert_allclose(later["logits"][0, 0], decoders.logits(tuned, row)[-1], atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(built, marks=pytest.mark.slow),
        functools.partial(built, packed=True),
        pytest.param(exported, marks=pytest.mark.slow),
        functools.partial(exported, merged=True),
    ],
    ids=["builder", "4 bits", "Optimum", "merged"],
)
def test_tokens_and_a_mask_are_enough_and_the_export_keeps_its_cache(make):
    model, inputs = make(), batch()
    trainer = suture.Trainer(model, optimizer=optax.adam(0.03), lora=QV)
    assert len(trainer.parameters) == 4
    losses = [trainer.step(inputs) for _ in range(10)]
    np.testing.assert_allclose(losses[0], next_token_loss(model, inputs), rtol=1e-5)
    tuned = trainer.to_model().to_proto()
    assert (tuned.graph.input, tuned.graph.output) == (model.graph.input, model.graph.output)
    if not any(node.op_type == "MatMulNBits" for node in model.graph.node):
        assert [each.name for each in tuned.graph.initializer] == [each.name for each in model.graph.initializer]
    last = trainer.step(inputs)
    assert last < 0.8 * losses[0]
    np.testing.assert_allclose(last, next_token_loss(tuned, inputs), rtol=1e-4)
    assert_branches_agree(tuned)


def test_each_way_to_give_labels_means_the_next_token():
    model, inputs = built(local_window_size=3, sliding_window_cache=1), batch()
    expected = next_token_loss(built(local_window_size=3), inputs)
    in_place = np.where(inputs["attention_mask"], inputs["input_ids"], -100)
    moved = np.pad(in_place[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    left = {name: np.stack([array[0], np.roll(array[1], 2)]) for name, array in inputs.items()}
    default, shifting = suture.Trainer(model), suture.Trainer(model, Loss(shift=True))
    found = [default.evaluate(inputs, labels) for labels in (None, in_place, moved)]
    found += [default.evaluate(inputs | {"labels": in_place}), default.evaluate(left)]
    found += [shifting.evaluate(inputs), shifting.evaluate(inputs, in_place)]
    np.testing.assert_allclose(found, [expected] * 7, rtol=1e-5)
    unpadded = batch((6, 6))
    assert default.evaluate({"input_ids": unpadded["input_ids"]}) == default.evaluate(unpadded)
    with pytest.raises(suture.SutureError, match="input_ids"):
        default.step({"attention_mask": inputs["attention_mask"]}, moved)


@pytest.mark.slow
def test_a_batch_may_still_bring_a_past():
    model, row = exported(), batch((6,))
    cache = run_onnxruntime(model, whole_feed(model, {name: array[:, :4] for name, array in row.items()}))
    feed = whole_feed(model, row | {"input_ids": row["input_ids"][:, 4:]}, cache)
    trainer = suture.Trainer(model, optimizer=optax.sgd(0.0))
    first = trainer.step(row)
    scores = run_onnxruntime(model, feed)["logits"]
    expected = optax.softmax_cross_entropy_with_integer_labels(scores, feed["input_ids"]).mean()
    np.testing.assert_allclose(trainer.step(feed, feed["input_ids"]), expected, rtol=1e-5)
    np.testing.assert_allclose(trainer.step(row), first, rtol=1e-5)


@pytest.mark.slow
def test_a_decoder_takes_a_new_head():
    trainer = suture.Trainer(built(), optimizer=optax.adam(0.03), head=Head(3, pooling="last"), lora=QV)
    losses = [trainer.step(batch(), np.array([0, 2])) for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    with pytest.raises(suture.SutureError, match=r"cannot hold 'new_head\.bias'"):
        trainer.save_adapter("unwritten")


def test_an_export_takes_the_files_of_its_genai_folder_along(tmp_path, caplog):
    for folder in (source := tmp_path / "source", target := tmp_path / "tuned"):
        folder.mkdir()
    onnx.save(built(), source / "model.onnx")
    config = json.dumps({"model": {"type": "llama", "decoder": {"filename": "model.onnx"}}, "search": {"top_k": 5}})
    (source / "genai_config.json").write_text(config)
    (source / "tokenizer.json").write_text("{}")
    trainer = suture.Trainer(source / "model.onnx", lora=QV)
    for _ in range(2):
        trainer.export(target / "new.onnx")
    assert sorted(path.name for path in target.iterdir()) == ["genai_config.json", "new.onnx", "tokenizer.json"]
    assert json.loads((target / "genai_config.json").read_text()) == json.loads(
        config.replace("model.onnx", "new.onnx")
    )
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    trainer.export(source / "new.onnx")
    assert (source / "genai_config.json").read_text() == config
    assert "export to a folder of its own" in caplog.text


def test_adapters_of_earlier_releases_load():
    model, stored = built(packed=True), Path(__file__).parents[2] / "stored"
    feed, lora = whole_feed(model, batch()), LoRA(["qkv_proj", "o_proj"], rank=1, alpha=3)
    recorded = [4.347735, 3.695073]  # the losses with which those runs went on
    trainer = suture.Trainer(model, optimizer=optax.sgd(0.5), lora=lora)
    for load in (
        lambda: trainer.set_parameters(stored / "format_1/decoder.parameters.safetensors"),
        lambda: trainer.load_checkpoint(stored / "format_2/decoder.checkpoint.safetensors"),
    ):
        load()
        np.testing.assert_allclose([trainer.step(feed, feed["input_ids"]) for _ in recorded], recorded, rtol=1e-5)
    tuned = with_adapter(built(), stored / "format_2/decoder.parameters.safetensors")
    losses = optax.softmax_cross_entropy_with_integer_labels(run_onnxruntime(tuned, feed)["logits"], feed["input_ids"])
    np.testing.assert_allclose(losses.mean(), recorded[0], rtol=1e-5)


def test_a_weight_that_each_branch_stores_is_exported_to_both():
    model = exported(merged=True)
    (weight,) = (each for each in model.graph.initializer if each.name == "q_proj")
    for branch in model.graph.node[0].attribute:
        branch.g.initializer.append(weight)
    model.graph.initializer.remove(weight)
    with pytest.warns(suture.TrainingWarning, match="does not depend on"):
        trainer = suture.Trainer(model, trainable="*q_proj*")
    trainer.set_parameters({name: value * (k + 2) for k, (name, value) in enumerate(trainer.parameters.items())})
    assert_branches_agree(trainer.to_model().to_proto())
