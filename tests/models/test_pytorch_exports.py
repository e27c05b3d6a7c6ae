"""Untouched exports of real models, against the PyTorch modules that they came from."""

import numpy as np
import onnx
import pytest

import suture
from suture import passes
from suture.graph.parameters import parameters
from tests.support import relative_error, run_onnxruntime

pytestmark = pytest.mark.slow


def same_parameter(values, module):
    """The module's parameter that holds `values`, and whether the file has it transposed. Exporters rename them."""
    for parameter in module.parameters():
        for transposed in (False, True)[: 1 + (values.ndim == 2)]:
            own = parameter.detach().numpy().T if transposed else parameter.detach().numpy()
            if own.shape == values.shape and np.allclose(own[:8], values[:8], 1e-4, 1e-6):
                return parameter, transposed
    raise AssertionError("the file has a parameter that the module lacks")


def assert_close_gradients(found, expected):
    """A key's bias has a gradient of exactly zero, since softmax ignores a shift. Both sides hold rounding there."""
    largest = max(np.linalg.norm(value) for value in expected.values())
    vanishing = [name for name, value in expected.items() if np.linalg.norm(value) < 1e-6 * largest]
    assert all("key.bias" in name and np.linalg.norm(found[name]) < 1e-6 * largest for name in vanishing)
    worst = max(relative_error(found[name], value) for name, value in expected.items() if name not in vanishing)
    print(f"worst gradient: {worst:.1e}")
    assert worst < 1e-3


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["minilm", "roberta", "distilgpt2", "resnet50"])
def test_outputs_and_gradients(name, exporter, tmp_path):
    import torch

    from benchmarks import models

    path, rng = models.export(name, exporter, pretrained=True), np.random.default_rng(0)
    feed = models.ARCHITECTURES[name].inputs(rng, 3, 96 if name == "resnet50" else 37)
    if "attention_mask" in feed:
        feed["attention_mask"][1, 11:] = 0
    module = models.fold_batch_norms(models.build(name, pretrained=True))
    logits = module(*map(torch.from_numpy, feed.values()))
    error = relative_error(suture.compile(path)(feed)["logits"], logits.detach())
    print(f"outputs: {error:.1e}")
    assert error < 1e-4

    feed["logits_grad"] = rng.standard_normal(logits.shape, np.float32)
    logits.backward(torch.from_numpy(feed["logits_grad"]))
    pipeline = passes.Pipeline("simplify,gradient{of=logits},share-initializers,layout-external-data,assign-streams")
    suture.save(pipeline.run(path), saved := tmp_path / "gradient.onnx")
    onnx.checker.check_model(saved, full_check=True)
    owners = {tensor.name: same_parameter(tensor.values, module) for tensor in parameters(suture.load(path))}
    assert {owner for owner, _ in owners.values()} == set(module.parameters())
    names = {parameter: name for name, parameter in module.named_parameters()}
    for outputs in (suture.compile(saved)(feed), run_onnxruntime(saved, feed)):
        found = dict.fromkeys(names.values(), 0)
        for weight, (owner, transposed) in owners.items():  # a tied weight may be in the file twice
            gradient = np.asarray(outputs[f"{weight}_grad"])
            found[names[owner]] += gradient.T if transposed else gradient
        assert_close_gradients(found, {name: parameter.grad.numpy() for parameter, name in names.items()})
