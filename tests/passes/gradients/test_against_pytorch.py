"""Whole exported models, whose gradients must match PyTorch's own."""

import warnings

import numpy as np
import onnx
import pytest

import suture
from tests.passes.gradients.checking import differentiate
from tests.support import in_float64, normal, run_onnxruntime

pytestmark = pytest.mark.slow


def as_exported(module, model):
    """For each initializer, the PyTorch parameter that it holds and whether it is transposed. Names do not say."""

    def fingerprint(values):
        return values.shape, np.ascontiguousarray(values[:8]).tobytes()

    found = {}
    for parameter in module.parameters():
        values = parameter.detach().numpy()
        found[fingerprint(values.T)] = parameter, True
        found[fingerprint(values)] = parameter, False
    floats = {name: tensor for name, tensor in model.initializers.items() if tensor.shape}
    return {name: found[key] for name, tensor in floats.items() if (key := fingerprint(tensor.values)) in found}


def assert_matches(module, path, feed, *, in_onnxruntime, tolerance=1e-3):
    import torch

    model = suture.load(path)
    pairs = as_exported(module, model)
    assert {parameter for parameter, _ in pairs.values()} == set(module.parameters())
    logits = in_float64(module.eval(), feed)
    cotangent = normal(*logits.shape)
    logits.backward(torch.from_numpy(cotangent))
    graph = differentiate(model, "logits", list(pairs))
    feed = {**feed, "logits_grad": cotangent}
    runs = [lambda: suture.compile(graph)(feed)] + [lambda: run_onnxruntime(graph, feed)] * in_onnxruntime
    largest = max(parameter.grad.norm().item() for parameter in module.parameters())
    for run in runs:
        results, totals = run(), {}
        for name, (parameter, is_transposed) in pairs.items():  # an exporter may store a tied weight twice
            term = np.asarray(results[f"{name}_grad"])
            totals[parameter] = totals.get(parameter, 0) + (term.T if is_transposed else term)
        for name, (parameter, _) in pairs.items():
            expected = parameter.grad.numpy()
            # A key's bias has no true gradient, so all that is found for it is rounding.
            allowed = tolerance * np.linalg.norm(expected) + 1e-6 * largest
            assert np.linalg.norm(totals[parameter] - expected) < allowed, name


def export(module, feed, path, axes):
    import torch

    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)  # or the exporter would merge equal ones
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, feed.values()))
        names = {"input_names": list(feed), "output_names": ["logits"], "dynamic_axes": dict.fromkeys(feed, axes)}
        torch.onnx.export(module.eval(), arguments, path, dynamo=False, do_constant_folding=False, **names)


def test_vit():
    import transformers as hf

    from benchmarks import exported
    from benchmarks.models import Logits

    module = Logits(hf.ViTForImageClassification.from_pretrained(exported.VIT), ["pixel_values"])
    assert_matches(module, exported.vit(), {"pixel_values": normal(1, 3, 224, 224)}, in_onnxruntime=True)


def test_smollm2():
    import torch
    import transformers as hf

    from benchmarks import exported
    from benchmarks.models import Logits

    model = hf.AutoModelForCausalLM.from_pretrained(exported.SMOLLM2, dtype=torch.float32)
    model.config.use_cache = False
    ids = np.random.default_rng(0).integers(0, 40_000, (2, 12))
    feed = {"input_ids": ids, "attention_mask": (np.arange(12) < [[12], [7]]).astype(np.int64)}
    assert_matches(Logits(model, list(feed)), exported.smollm2(), feed, in_onnxruntime=True)


def test_u_net(tmp_path):
    import torch
    from torch import nn

    def stage(inputs, outputs, norm):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect"), norm, nn.SiLU())

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.top = stage(3, 8, nn.BatchNorm2d(8))
            self.middle = stage(8, 16, nn.GroupNorm(4, 16))
            self.bottom = stage(16, 32, nn.InstanceNorm2d(32, affine=True))
            self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
            self.merge = stage(32, 8, nn.BatchNorm2d(8))
            self.head = nn.Conv2d(16, 2, 1)

        def forward(self, x):
            top = self.top(x)
            middle = self.middle(nn.functional.max_pool2d(top, 2))
            merged = self.merge(torch.cat([self.up(self.bottom(nn.functional.avg_pool2d(middle, 2))), middle], 1))
            return self.head(torch.cat([nn.functional.interpolate(merged, scale_factor=2, mode="bilinear"), top], 1))

    torch.manual_seed(0)
    module = UNet()
    export(module, {"x": normal(1, 3, 16, 16)}, tmp_path / "unet.onnx", {0: "batch", 2: "height", 3: "width"})
    onnx.checker.check_model(differentiate(tmp_path / "unet.onnx", "logits", "*").to_proto(), full_check=True)
    assert_matches(module, tmp_path / "unet.onnx", {"x": normal(2, 3, 24, 32)}, in_onnxruntime=True)


def test_lstm_language_model(tmp_path):
    import torch
    from torch import nn

    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(100, 24)
            self.lstm = nn.LSTM(24, 32, num_layers=2, batch_first=True)
            self.head = nn.Linear(32, 100)

        def forward(self, ids):
            return self.head(self.lstm(self.embedding(ids))[0])

    torch.manual_seed(0)
    module, ids = LanguageModel(), np.random.default_rng(0).integers(0, 100, (3, 20))
    export(module, {"ids": ids[:1, :5]}, tmp_path / "lstm.onnx", {0: "batch", 1: "sequence"})
    assert_matches(module, tmp_path / "lstm.onnx", {"ids": ids}, in_onnxruntime=False)
