"""Loss curves of real models, beside PyTorch's. Run with -s to see how far apart they are."""

import warnings

import numpy as np
import optax
import pytest

import suture
from suture.passes import LoRA, Loss
from tests.support import relative_error

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

STEPS = 20
cross_entropy = torch.nn.functional.cross_entropy


def pytorch_losses(module, optimizer, batches, loss=cross_entropy):
    losses = []
    for inputs, labels in batches:
        optimizer.zero_grad()
        value = loss(module(*map(torch.from_numpy, inputs.values())), torch.from_numpy(labels))
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return losses


def assert_follows(trainer, batches, expected, tolerance):
    found = np.array([trainer.step(*batch) for batch in batches])
    print(f"loss {expected[0]:.4f} to {expected[-1]:.4f}; largest difference {np.abs(found - expected).max():.2e}")
    assert expected[-4] < expected[0]  # the same batch
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def sentences(rng, batch, length):
    mask = (np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))).astype(np.int64)
    return {"input_ids": np.where(mask, rng.integers(5, 3000, (batch, length)), 1), "attention_mask": mask}


def test_roberta():
    from benchmarks import models

    def losses(*, autocast):
        module = models.build("roberta", pretrained=True)
        module.forward = torch.autocast("cpu", torch.bfloat16, autocast)(module.forward)
        optimizer = torch.optim.AdamW(module.parameters(), 1e-5, fused=True)
        return np.array(pytorch_losses(module, optimizer, batches, lambda x, y: cross_entropy(x.float(), y)))

    rng = np.random.default_rng(0)
    batches = [(sentences(rng, 2, 12), rng.integers(0, 2, 2)) for _ in range(4)] * (STEPS // 4)
    expected = losses(autocast=False)
    drift = np.abs(losses(autocast=True) - expected).max()
    print(f"PyTorch's own bfloat16 drifts by {drift:.2e}")
    path = models.export("roberta", "torchscript", pretrained=True)
    for precision, tolerance in (("float32", 1e-3), ("bfloat16", 2 * drift)):
        trainer = suture.Trainer(path, optimizer=optax.adamw(1e-5, weight_decay=0.01), precision=precision)
        assert_follows(trainer, batches, expected, tolerance)


@pytest.mark.parametrize("mode", ["TRAINING", "EVAL"])
def test_resnet18_with_live_batch_normalization(mode, tmp_path):
    """In evaluation mode the exporter also merges all the equal scales, biases and statistics of a new network."""
    import transformers as hf

    from benchmarks.models import Logits

    torch.manual_seed(0)
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    module, rng = Logits(hf.ResNetForImageClassification(config), ["x"]), np.random.default_rng(0)
    module.forward = lambda x: module.model(x).logits
    batches = [({"x": rng.standard_normal((8, 3, 40, 40), np.float32)}, rng.integers(0, 10, 8)) for _ in range(2)]
    batches *= STEPS // 2
    with warnings.catch_warnings(action="ignore"):
        options = {"training": getattr(torch.onnx.TrainingMode, mode), "do_constant_folding": False, "dynamo": False}
        torch.onnx.export(
            module, torch.from_numpy(batches[0][0]["x"]), tmp_path / "m.onnx", input_names=["x"], **options
        )
    trainer = suture.Trainer(tmp_path / "m.onnx", optimizer=optax.sgd(1e-4, momentum=0.9))
    assert trainer.parameters.keys() == dict(module.named_parameters()).keys()
    module.load_state_dict({name: torch.tensor(np.array(x)) for name, x in trainer.statistics.items()}, strict=False)
    expected = pytorch_losses(module.train(), torch.optim.SGD(module.parameters(), 1e-4, momentum=0.9), batches)
    assert_follows(trainer, batches, expected, 1e-2)
    means = {name: value for name, value in module.named_buffers() if name.endswith("running_mean")}
    assert len(means) == 20
    assert max(relative_error(trainer.statistics[name], value) for name, value in means.items()) < 1e-2


def test_smollm2_with_lora():
    import transformers as hf

    from benchmarks import exported, models

    rng = np.random.default_rng(0)
    feeds = [sentences(rng, 2, 12) for _ in range(4)] * (STEPS // 4)
    batches = [(x, np.where(x["attention_mask"] * (np.arange(12) > 2), x["input_ids"], -100)) for x in feeds]
    lora = LoRA(["q_proj", "v_proj"], rank=4, alpha=8)
    trainer = suture.Trainer(exported.smollm2(), Loss(shift=True), optax.adam(3e-4), lora=lora)
    own = {name: torch.tensor(np.array(value), requires_grad=True) for name, value in trainer.parameters.items()}
    assert len(own) == 30 * 2 * 2

    network = hf.AutoModelForCausalLM.from_pretrained(exported.SMOLLM2, dtype=torch.float32)
    module = models.Logits(network.requires_grad_(False), list(feeds[0])).eval()
    for name, layer in module.named_modules():
        if name.endswith(("q_proj", "v_proj")):
            down, up = own[f"{name}.lora_A.weight"], own[f"{name}.lora_B.weight"]
            layer.register_forward_hook(lambda _, x, y, down=down, up=up: y + 2 * x[0] @ down.T @ up.T)

    def next_token_loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    expected = pytorch_losses(module, torch.optim.Adam(own.values(), 3e-4), batches, next_token_loss)
    assert_follows(trainer, batches, expected, 5e-3)
