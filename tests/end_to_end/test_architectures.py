"""Five default SGD steps on an untouched export, against the same steps on the PyTorch module."""

import re
import warnings

import numpy as np
import optax
import pytest

import suture
from suture.runtime.weights.overrides import with_initializers
from tests.support import run_onnxruntime

pytestmark = pytest.mark.slow

NAMES = """albert bag_of_words bart bert bloom coincidences conv_batch_norm cross_attention deberta distilbert electra
first_state gated gemma gpt2 gpt_neox group_norm gru live_batch_norm llama lstm mpnet opt poolformer qwen2 rnn roberta
siamese spectrogram swin t5 timm_convnext timm_mixer timm_vit transformer vit whisper""".split()  # noqa: SIM905

# The exports that lost the answer: the cause, and what the user is told.
_FOLDED_NORM = "in eval mode the BatchNormalization is folded into the Conv", "BatchNormalization .* folded into it"
_FOLDED_PROJECTION = "the relative positions' projection is folded for the batch", "pos_key_proj.* for one batch size"
_FOLDED_MASK = "the shifted windows' position bias is folded with their mask", "bias_table for one batch size"
_FOLDED_ZEROS = "a table of zeros is looked up, so its index is gone", "onnx::Add.* cannot be recovered"
LOST = {
    **{("conv_batch_norm", e, state): _FOLDED_NORM for e in ("dynamo", "torchscript") for state in (False, True)},
    **{("deberta", "dynamo", state): _FOLDED_PROJECTION for state in (False, True)},
    **{("swin", "dynamo", state): _FOLDED_MASK for state in (False, True)},
    ("swin", "torchscript", False): _FOLDED_ZEROS,
}
RATE, STEPS, TOLERANCE = 0.05, 5, 1e-4


def train_in_pytorch(module, inputs, labels):
    import torch

    optimizer = torch.optim.SGD(module.parameters(), RATE)
    for layer in module.modules():  # the export has no Dropout
        layer.training = isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)
    for _ in range(STEPS):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(*inputs.values()), torch.from_numpy(labels)).backward()
        optimizer.step()
    return module.eval()(*inputs.values()).detach().numpy()


def test_every_architecture_is_listed():
    from tests.end_to_end.architectures import ARCHITECTURES

    assert sorted(ARCHITECTURES) == NAMES


@pytest.mark.parametrize("perturbed", [False, True], ids=["fresh", "perturbed"])
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_default_steps_equal_pytorchs(name, exporter, perturbed, tmp_path):
    compare(name, exporter, perturbed, tmp_path)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["bert", "live_batch_norm", "timm_vit"])
def test_with_a_dynamic_batch_size(name, exporter, tmp_path):
    compare(name, exporter, False, tmp_path, dynamic=True)


def compare(name, exporter, perturbed, tmp_path, dynamic=False):
    from tests.end_to_end import architectures

    path = architectures.export(name, exporter, perturbed, dynamic)
    module, inputs = architectures.build(name, perturbed)
    feed, labels = {key: value.numpy() for key, value in inputs.items()}, np.arange(architectures.BATCH) % 2
    before, expected = run_onnxruntime(path, feed)["logits"], train_in_pytorch(module, inputs, labels)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        trainer = suture.Trainer(path, optimizer=optax.sgd(RATE))
    for _ in range(STEPS):
        trainer.step(feed, labels)
    trainer.export(tmp_path / "tuned.onnx")
    found = run_onnxruntime(tmp_path / "tuned.onnx", feed)["logits"]
    error = np.abs(found - expected).max()
    print(f"logits moved by {np.abs(expected - before).max():.1e}, and differ by {error:.1e}")
    assert np.abs(expected - before).max() > 10 * TOLERANCE

    trainer.save_parameters(tmp_path / "tuned.safetensors")
    swapped = with_initializers(suture.load(path), tmp_path / "tuned.safetensors")
    np.testing.assert_allclose(run_onnxruntime(swapped, feed)["logits"], found, atol=1e-5)
    if lost := LOST.get((name, exporter, perturbed)):
        assert sum(w.category is suture.TrainingWarning and bool(re.search(lost[1], str(w.message))) for w in told) == 1
    else:
        assert error < TOLERANCE
