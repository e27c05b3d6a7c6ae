"""PyTorch's exports of one network, against what PyTorch made of it. `tests.stored.write_exports` has the network."""

import warnings

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import suture
from suture.runtime.weights.overrides import with_initializers
from tests.runtime.training.models import assert_close
from tests.stored import EXPORTERS, FOLDER
from tests.support import run_onnxruntime

RECORDED = np.load(FOLDER / "pytorch.npz")
FEED, LABELS = {"ids": RECORDED["ids"]}, RECORDED["labels"]
STATE = {name.removeprefix("state/"): RECORDED[name] for name in RECORDED if name.startswith("state/")}


@pytest.fixture(params=EXPORTERS)
def path(request):
    return FOLDER / f"{request.param}.onnx"


def logits(model):
    return run_onnxruntime(model, FEED)["logits"]


@pytest.mark.slow
def test_five_steps_equal_pytorchs_in_every_form_that_is_saved(path, tmp_path):
    with warnings.catch_warnings(action="error", category=suture.TrainingWarning):
        trainer = suture.Trainer(path, optimizer=optax.sgd(0.1))
    for _ in range(5):
        trainer.step(FEED, LABELS)
    trainer.save_parameters(saved := tmp_path / "tuned.safetensors")
    session = suture.compile(path)
    session.update_initializers(saved)
    for found in (logits(trainer.to_model()), session(FEED)["logits"]):
        np.testing.assert_allclose(found, RECORDED["logits"], atol=2e-5)
    for again in (suture.Trainer(path, initializers=saved), suture.Trainer(trainer.to_model())):
        assert_close(again.parameters, trainer.parameters, 0)


@pytest.mark.slow
def test_gradient_and_to_jax_have_the_trainers_parameters(path):
    cotangent = np.random.default_rng(0).standard_normal((3, 9), np.float32)
    apply, parameters = suture.to_jax(path)
    assert parameters.keys() == suture.Trainer(path).parameters.keys()
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(lambda values: (apply(values, FEED)["logits"] * cotangent).sum()))(parameters)
    found = suture.compile(path, pipeline="simplify,gradient")(FEED | {"logits_grad": cotangent})
    assert_close({name.removesuffix("_grad"): found[name] for name in found if name != "logits"}, expected, 1e-4)


def test_a_tied_or_folded_weight_answers_to_each_of_its_names(path):
    names = [list(suture.Trainer(path, trainable=name).parameters) for name in ("words", "head", "positions.*")]
    assert names[0] == names[1]
    assert [len(each) for each in names] == [1, 1, 1]


@pytest.mark.parametrize("names", [["words.weight"], ["head.weight"], ["words.weight", "head.weight"]])
def test_a_swap_of_a_tied_weight_reaches_both_layers_with_no_compile(path, names):
    values = dict.fromkeys(names, STATE["words.weight"])
    trainer = suture.Trainer(path, trainable="words")
    trainer.set_parameters({next(iter(trainer.parameters)): STATE["words.weight"]})
    np.testing.assert_allclose(logits(with_initializers(suture.load(path), values)), logits(trainer.to_model()), 1e-5)
    if len(names) == 2:
        session = suture.compile(path)
        session(FEED)
        count = session.compile_count
        session.update_initializers(values)
        np.testing.assert_allclose(session(FEED)["logits"], logits(trainer.to_model()), atol=1e-5)
        assert session.compile_count == count


@pytest.mark.parametrize("name", ["left.bias", "right.bias", "mix.bias", "first.bias", "clone.bias"])
def test_a_swap_leaves_the_weights_that_were_merged_with_it(path, name, tmp_path):
    trainer = suture.Trainer(path, trainable=name)
    trainer.set_parameters(values := {name: np.float32([1, -2, 3, 0.5])})
    safetensors.numpy.save_file(values, file := tmp_path / "one.safetensors")
    for supplied in (values, file):
        found = logits(with_initializers(suture.load(path), supplied))
        np.testing.assert_allclose(found, logits(trainer.to_model()), atol=1e-6)


def test_a_copy_that_was_frozen_by_name_stays_behind_in_saved_parameters(tmp_path):
    model = suture.load(FOLDER / "torchscript.onnx")
    head = next(name for name, tensor in model.initializers.items() if tuple(tensor.shape) == (4, 9))
    trainer = suture.Trainer(model, trainable="words.weight", frozen=head)
    trainer.set_parameters({"words.weight": STATE["words.weight"]})
    trainer.save_parameters(saved := tmp_path / "tuned.safetensors")
    np.testing.assert_allclose(logits(with_initializers(model, saved)), logits(trainer.to_model()), atol=1e-6)


def test_a_name_whose_values_the_file_cannot_take_is_refused():
    with pytest.raises(
        suture.SutureError, match=r"'positions\.weight' cannot be replaced.*folded it into 'embedding_1'"
    ):
        suture.compile(FOLDER / "dynamo.onnx", initializers={"positions.weight": STATE["positions.weight"]})
    with pytest.raises(suture.SutureError, match=r"'first\.weight': the exporter stored it as 'onnx::MatMul"):
        suture.compile(FOLDER / "torchscript.onnx", initializers={"first.weight": STATE["first.weight"]})


def test_a_linear_weight_that_dynamo_transposed_is_swapped_by_its_own_name():
    model = with_initializers(suture.load(FOLDER / "dynamo.onnx"), {"clone.weight": STATE["clone.weight"]})
    np.testing.assert_array_equal(model.initializers["clone.weight.folded"].values, STATE["clone.weight"].T)
    assert not np.allclose(model.initializers["val_24"].values, STATE["clone.weight"].T)
