"""Weights from PyTorch, for graphs that it exported without them."""

import warnings

import numpy as np
import optax
import pytest

import suture
from tests.support import normal, parse

pytestmark = pytest.mark.slow


def network():
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 3)
            self.register_buffer("spread", torch.rand(4) + 1)
            self.norm.running_mean.normal_()
            self.tied = self.first

        def forward(self, x):
            return self.last(self.norm(self.first(x / self.spread)).relu())

    torch.manual_seed(0)
    return torch, Network().eval()


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("form", ["module", "state dict", "state dict of parameters", "safetensors"])
def test_an_export_without_weights_runs_and_trains_but_not_its_buffers(tmp_path, dynamo, form):
    torch, module = network()
    x, path = normal(6, 4), tmp_path / "m.onnx"
    if form == "safetensors":
        del module.tied  # the format has no tied names
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "output_names": ["y"], "export_params": False, "dynamo": dynamo}
        options["optimize"] = False if dynamo else None  # it would fold the normalization into the weights
        torch.onnx.export(module, (torch.from_numpy(x),), path, verbose=False, **options)
    module.norm.running_var.mul_(2)  # at export it equalled the scale, and TorchScript merged the two
    supplied = {"module": module, "state dict": module.state_dict()}.get(form) or module.state_dict(keep_vars=True)
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(module.state_dict(), supplied := tmp_path / "w.safetensors")
    found = suture.compile(path, initializers=supplied)({"x": x})["y"]
    np.testing.assert_allclose(found, module(torch.from_numpy(x)).detach().numpy(), atol=1e-5)
    trainer = suture.Trainer(path, initializers=supplied, loss="cross_entropy", optimizer=optax.sgd(0.1))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    losses = [float(trainer.step({"x": x}, np.arange(6) % 3)) for _ in range(3)]
    assert losses[-1] < losses[0]
    trained = {name.replace("tied", "first") for name in trainer.parameters}
    if not dynamo and form in ("state dict", "safetensors"):
        trained -= {"spread"}  # neither this file nor these values tell it from a parameter
    assert trained == set(dict(module.named_parameters()))
    assert all(tensor.equal(before[name]) for name, tensor in module.state_dict().items())


def test_strided_and_bfloat16_tensors_are_copied():
    torch = pytest.importorskip("torch")
    model = parse(
        "g () => (float[8, 4] y) {c = Cast<to = 1>(b) y = Add(a, c)}", a=normal(8, 4), b=normal(8, 4).astype("bfloat16")
    )
    a, b = torch.randn(4, 8, requires_grad=True).T, torch.randn(8, 8).bfloat16()[:, ::2]
    expected = (a + b.float()).detach().numpy()
    session = suture.compile(model, initializers={"a": a, "b": b})
    a.detach().zero_(), b.zero_()
    np.testing.assert_array_equal(session({})["y"], expected)
