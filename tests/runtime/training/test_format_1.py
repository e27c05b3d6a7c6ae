"""The files of release 0.1.0, against what that release made of them."""

import numpy as np
import pytest

import suture
from suture.runtime.weights.overrides import with_initializers
from tests.runtime.training.models import assert_close
from tests.stored import FOLDER
from tests.stored.write_format_1 import RUNS, normalized, start
from tests.support import run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::suture.TrainingWarning")

OLD = FOLDER / "format_1"
RESULTS = np.load(OLD / "results.npz")


def predicted(model, inputs):
    """The logits in onnxruntime. One of the models takes one example at a time."""
    parts = [{"x": x[None]} for x in inputs["x"]] if "x" in inputs else [inputs]
    return np.concatenate([run_onnxruntime(model, part)["logits"] for part in parts])


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("lora" in name)) for name in RUNS])
def test_a_checkpoint_goes_on_as_it_would_have(name, tmp_path):
    trainer, batch = start(name)
    assert trainer.load_checkpoint(OLD / f"{name}.checkpoint.safetensors") == {"position": 2}
    trainer.save_checkpoint(tmp_path)
    again, _ = start(name)
    again.load_checkpoint(tmp_path)
    assert_close(again.parameters, trainer.parameters, 0)
    np.testing.assert_allclose([again.step(*batch) for _ in range(2)], RESULTS[f"{name}/losses"], 1e-5)
    np.testing.assert_allclose(predicted(again.to_model(), batch[0]), RESULTS[f"{name}/logits"], atol=2e-5)


def test_a_checkpoint_still_belongs_to_its_choice_of_weights():
    trainer = suture.Trainer(FOLDER / "torchscript.onnx", frozen="*.bias")
    with pytest.raises(suture.SutureError, match=r"it also trains 'clone\.bias'"):
        trainer.load_checkpoint(OLD / "torchscript.checkpoint.safetensors")
    assert "gate" in trainer.parameters


@pytest.mark.parametrize("name", RUNS)
def test_saved_parameters_give_the_model_that_was_trained(name):
    trainer, (inputs, _) = start(name)
    model = suture.load(normalized() if name == "normalized" else FOLDER / f"{name.partition('-')[0]}.onnx")
    if name.endswith("lora"):
        model = suture.passes.Pipeline([suture.passes.LoRA(["first", "head"], rank=1)]).run(model)
    trainer.set_parameters(saved := OLD / f"{name}.parameters.safetensors")
    for tuned in (with_initializers(model, saved), trainer.to_model()):
        np.testing.assert_allclose(predicted(tuned, inputs), RESULTS[f"{name}/saved"], atol=2e-5)
