"""Small models and oracles that many tests use."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import suture


def parse(text, opset=21, ir_version=10, imports="", **initializers):
    """A model from ONNX's text syntax, with keyword arguments as its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def run_onnxruntime(model, feed):
    """The outputs by name, for a path, a ModelProto or a suture.Model."""
    if isinstance(model, suture.Model):
        model = model.to_proto()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def in_float64(module, feed):
    """Calls a PyTorch module, which it widens. Its float32 gradients can be further from the truth than Suture's."""
    import torch

    tensors = map(torch.from_numpy, feed.values())
    return module.double()(*(x.double() if x.is_floating_point() else x for x in tensors))


def assert_same_outputs(found, expected, rtol=1e-5, atol=1e-6):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(np.asarray(found[name]), value, rtol, atol, err_msg=name, strict=True)


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def op_types(model):
    return [node.op for node in model.graph.nodes]
