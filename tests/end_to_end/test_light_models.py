"""The image networks that ship with ONNX. Their weights are ConstantOfShape nodes, so XLA sees repeated values."""

from pathlib import Path

import numpy as np
import onnx.backend.test
import pytest

import suture
from tests.support import run_onnxruntime

FOLDER = Path(onnx.backend.test.__file__).parent / "data" / "light"
LARGE = ("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50", "shufflenet", "vgg19", "zfnet512")


@pytest.mark.parametrize("name", ["squeezenet", *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)])
def test_light_model(name):
    model = onnx.load(FOLDER / f"light_{name}.onnx")
    # With equal weights a softmax is the same whatever went wrong before it, so its input is compared too.
    model.graph.output.add(name=model.graph.node[-1].input[0])
    session = suture.compile(model)
    (image,) = session.get_inputs()
    feed = {image.name: np.linspace(0, 1, np.prod(image.shape), False, dtype=np.float32).reshape(image.shape)}
    result, before = session.run(None, feed)
    stored = onnx.numpy_helper.to_array(onnx.load_tensor(FOLDER / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(before, [*run_onnxruntime(model, feed).values()][1], 2e-3, strict=True)
    np.testing.assert_allclose(result, stored, 2e-3, strict=True)
