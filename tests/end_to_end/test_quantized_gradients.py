"""The gradients of real quantized files, against their float originals' and against PyTorch's fake quantization."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import suture
from tests.support import normal

pytestmark = pytest.mark.slow


def cosine(first, second):
    first, second = np.ravel(first).astype(float), np.ravel(second).astype(float)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def fake_quantized_gradients(path, x, labels):
    """Those of a ResNet's real weights in PyTorch, by name. The file may be float or QDQ."""
    torch = pytest.importorskip("torch")
    functional, graph = torch.nn.functional, onnx.load(path).graph
    values = {each.name: torch.tensor(numpy_helper.to_array(each).copy()) for each in graph.initializer}
    weights = {
        name: value.requires_grad_() for name, value in values.items() if value.ndim > 1 and value.is_floating_point()
    }
    values["x"], ops = (
        torch.tensor(x),
        {
            "Add": torch.add,
            "Flatten": lambda x: x.flatten(1),
            "Gemm": functional.linear,
            "GlobalAveragePool": lambda x: x.mean((2, 3), True),
            "MaxPool": lambda x: functional.max_pool2d(x, 3, 2, 1),
            "QuantizeLinear": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, float(s), int(z), -128, 127),
            "Relu": torch.relu,
        },
    )
    for node in graph.node:
        attrs, inputs = {a.name: helper.get_attribute_value(a) for a in node.attribute}, [values[n] for n in node.input]
        if node.op_type == "Conv":
            y = functional.conv2d(*inputs, attrs["strides"], attrs["pads"][:2])
        elif node.op_type != "DequantizeLinear":
            y = ops[node.op_type](*inputs)
        elif not (y := inputs[0]).is_floating_point():
            weights[node.input[0]] = y = (y * inputs[1].reshape(-1, *[1] * (y.ndim - 1))).requires_grad_()
        values[node.output[0]] = y
    functional.cross_entropy(values["logits"], torch.tensor(labels)).backward()
    return {name: weight.grad.numpy() for name, weight in weights.items() if weight.ndim > 1}


def test_a_qdq_resnet_is_as_near_the_float_one_as_pytorchs_fake_quantization(tmp_path):
    from benchmarks import recovery

    original, feed, labels = recovery.resnet18(), recovery.crops(8, is_held_out=True), np.arange(8) * 99
    quantized = recovery.in_qdq(original, tmp_path / "qdq.onnx", recovery.crops(32))
    floats, faked = (fake_quantized_gradients(path, feed["x"], labels) for path in (original, quantized))
    found = suture.Trainer(quantized).compute_gradients(feed, labels)
    rows = [(found[f"{name}_quantized"], faked[f"{name}_quantized"], gradient) for name, gradient in floats.items()]
    ours, theirs, between = (np.array([cosine(row[i], row[j]) for row in rows]) for i, j in ((0, 2), (1, 2), (0, 1)))
    print("Suture and float", ours.round(2), "PyTorch and float", theirs.round(2), "the two", between.round(2))
    assert len(rows) == 21
    assert (ours > theirs - 0.05).all()
    assert (between > 0.97).all()


def test_each_layer_of_int8_minilm_is_near_the_float_one():
    from benchmarks import exported, recovery

    texts = ["The cat sat on the mat, and looked at the door.", "Shares fell by two percent on Monday.", "Why not?"]
    feed = recovery.tokenized([*texts, " ".join(texts)], 32)
    weights = normal(*feed["input_ids"].shape, 384) * feed["attention_mask"][..., None]
    found, expected = (
        suture.Trainer(path, lambda outputs, labels: outputs["last_hidden_state"] * labels).compute_gradients(
            feed, weights
        )
        for path in (exported.quantized_minilm(), exported.minilm())
    )
    # A key's bias has no gradient but rounding errors.
    cosines = {
        n: cosine(found.get(f"{n}_quantized", found.get(n)), g) for n, g in expected.items() if "key.bias" not in n
    }
    print(len(cosines), sorted(cosines.items(), key=lambda item: item[1])[:6])
    assert min(cosines.values()) >= 0.9
