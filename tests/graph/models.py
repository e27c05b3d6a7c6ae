"""Models and files that the tests of weights share."""

import numpy as np
import onnx
from onnx import numpy_helper

import suture
from tests.support import normal, parse

X = normal(2, 64)


def two_layers(seed=0, head=0, **replaced):
    """A base of 16 KB and a small head. Tests pick their own `seed`, so that no two share a weight."""
    weights = {"base": normal(64, 64, seed=seed), "head": normal(64, 3, seed=1000 * seed + head)}
    weights["bias"] = normal(3, seed=1000 * seed + head)
    text = "g (float[n, 64] x) => (float[n, 3] y) {h = MatMul(x, base) p = MatMul(h, head) y = Add(p, bias)}"
    return parse(text, **weights | replaced)


def values_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def write(model, path, external=False):
    """Writes with onnx itself, in place."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(copy, path, save_as_external_data=external, location=f"{path.name}.data")
    return path


def refer(model, name, **entries):
    """Makes the initializer `name` external, with these entries."""
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def places(path):
    """The (location, offset, length) of each external initializer."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    entries = {t.name: {entry.key: entry.value for entry in t.external_data} for t in tensors if t.external_data}
    return {name: (e["location"], int(e["offset"]), int(e["length"])) for name, e in entries.items()}


def assert_computes(session, values, x=X):
    expected = x.astype(np.float64) @ values["base"] @ values["head"] + values["bias"]
    np.testing.assert_allclose(session({"x": x})["y"], expected, rtol=1e-4, atol=1e-3)


def assert_holds(path, model):
    """Both onnx and Suture read the weights of `model` from `path`."""
    for found in (onnx.load(path), suture.load(path).to_proto()):
        np.testing.assert_equal(values_of(found), values_of(model))


def address(array):
    return array.unsafe_buffer_pointer()
