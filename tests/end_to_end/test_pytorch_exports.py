"""Untouched exports of real models, against the PyTorch modules that they came from."""

import numpy as np
import onnx
import pytest

import suture
from suture import passes
from suture.graph.parameters.analysis import analyze
from suture.graph.parameters.selection import parameters
from tests.support import in_float64, relative_error, run_onnxruntime

pytestmark = pytest.mark.slow


def same_parameter(values, module):
    """The module's parameter that holds `values`, and whether the file has it transposed. Exporters rename them."""
    for parameter in module.parameters():
        for transposed in (False, True)[: 1 + (values.ndim == 2)]:
            own = parameter.detach().numpy().T if transposed else parameter.detach().numpy()
            if own.shape == values.shape and np.allclose(own[:8], values[:8], 1e-4, 1e-6):
                return parameter, transposed
    raise AssertionError("the file has a parameter that the module lacks")


def assert_close_gradients(found, expected, tolerance):
    """A key's bias has a gradient of exactly zero, since softmax ignores a shift. Both sides hold rounding there."""
    largest = max(np.linalg.norm(value) for value in expected.values())
    vanishing = [name for name, value in expected.items() if np.linalg.norm(value) < 1e-6 * largest]
    assert all("key.bias" in name and np.linalg.norm(found[name]) < 1e-6 * largest for name in vanishing)
    worst = max(relative_error(found[name], value) for name, value in expected.items() if name not in vanishing)
    print(f"worst gradient: {worst:.1e}")
    assert worst < tolerance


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
    logits = in_float64(module, feed)
    error = relative_error(suture.compile(path)(feed)["logits"], logits.detach())
    print(f"outputs: {error:.1e}")
    assert error < 1e-4

    feed["logits_grad"] = rng.standard_normal(logits.shape, np.float32)
    logits.backward(torch.from_numpy(feed["logits_grad"]))
    pipeline = passes.Pipeline("simplify,gradient{of=logits},share-initializers,layout-external-data,assign-streams")
    suture.save(pipeline.run(path), saved := tmp_path / "gradient.onnx")
    onnx.checker.check_model(saved, full_check=True)
    analyze(restored := suture.load(path).copy())
    owners = {tensor.name: same_parameter(tensor.values, module) for tensor in parameters(restored)}
    assert len(owners) == len(list(module.parameters()))
    assert {owner for owner, _ in owners.values()} == set(module.parameters())
    names = {parameter: name for name, parameter in module.named_parameters()}
    # One Relu that rounds to the other side of zero moves a ResNet's gradient by more than 1e-3: PyTorch's float32 is
    # up to 1e-2 from its own float64. The test below shows that nothing else is at fault.
    tolerance = 1e-2 if name == "resnet50" else 1e-3
    for outputs in (suture.compile(saved)(feed), run_onnxruntime(saved, feed)):
        found = dict.fromkeys(names.values(), 0)
        for weight, (owner, transposed) in owners.items():
            gradient = np.asarray(outputs[f"{weight}_grad"])
            found[names[owner]] += gradient.T if transposed else gradient
        assert_close_gradients(found, {name: parameter.grad.numpy() for parameter, name in names.items()}, tolerance)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_resnet_gradients_are_exact_in_float64(exporter):
    import torch

    from benchmarks import models

    model, rng = suture.load(models.export("resnet50", exporter, pretrained=True)), np.random.default_rng(0)
    module = models.fold_batch_norms(models.build("resnet50", pretrained=True))
    owners = {tensor: same_parameter(tensor.values, module)[0] for tensor in parameters(model)}
    for tensor, owner in owners.items():
        tensor.values = tensor.values.astype(np.float64)
        owner.data = torch.tensor(tensor.values)
    for tensor in model.graph.defined():
        if tensor.dtype == np.float32:
            tensor.dtype = np.dtype(np.float64)
    feed = {"pixel_values": rng.standard_normal((2, 3, 64, 64)), "logits_grad": rng.standard_normal((2, 1000))}
    module(torch.tensor(feed["pixel_values"])).backward(torch.tensor(feed["logits_grad"]))
    found = suture.compile(model, pipeline="simplify,gradient")(feed)
    assert max(relative_error(found[f"{tensor.name}_grad"], owner.grad) for tensor, owner in owners.items()) < 1e-10
