import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.passes.cpu.processors import integers, needs_kernels, plainly, run
from tests.support import normal, parse

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("processor", "left", "filters", "geometry", "products"),
    [
        ("avx2", "uint8", (24, 3, 3, 3), "strides=[2, 1], pads=[1, 2, 0, 1]", 1),
        ("avx512-bf16", "uint8", (24, 32, 1, 1), "group=1", 1),
        ("amx", "int8", (40, 5, 2, 3), "dilations=[2, 2], pads=[1, 1, 1, 1]", 1),
        ("avx2", "int8", (20, 1, 3, 3), "group=20, pads=[1, 1, 1, 1]", 1),
        ("avx2", "uint8", (16, 6, 3, 3), "group=2", 1),
        ("avx2", "uint8", (16, 30, 3, 3), "group=2", 0),
    ],
)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_integer_convolutions_are_exact(processor, left, filters, geometry, products, has_zeros):
    groups = int(geometry.partition("group=")[2].partition(",")[0] or 1)
    x, w = integers(left, 2, groups * filters[1], 7, 9), integers("int8", *filters)
    zeros = integers("int8", len(w), seed=1) * np.int8(has_zeros)
    text = f"g ({left}{list(x.shape)} x) => (int32[a, b, c, d] y) {{ y = ConvInteger<{geometry}>(x, w, zero, zeros) }}"
    found = run(parse(text, w=w, zero=(zero := integers(left)), zeros=zeros), {"x": x}, processor, products)
    text = f"g (float{list(x.shape)} x) => (float[a, b, c, d] y) {{ y = Conv<{geometry}>(x, w) }}"
    floats = parse(text, w=np.float32(w) - zeros.reshape(-1, 1, 1, 1))
    np.testing.assert_array_equal(found, plainly(floats, {"x": np.float32(x) - zero}))


BLOCK = """g (float[n, 3, 20, 20] x) => (float[n, 12] y) {
    stem = Conv<pads=[1, 1, 1, 1]>(x, first, first_bias) lit = Relu(stem)
    pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(lit)
    each = Conv<group=24, pads=[1, 1, 1, 1]>(pooled, depthwise, depthwise_bias) clipped = Relu(each)
    mixed = Conv(clipped, pointwise, pointwise_bias) sum = Add(mixed, pooled)
    mean = GlobalAveragePool(sum) rows = Flatten(mean) y = MatMul(rows, head)
}"""


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ QInt8", "QDQ QUInt8", "QOperator QUInt8", "dynamic"])
def test_a_quantized_network_stays_in_bytes_and_agrees_with_onnxruntime(form, tmp_path):
    shapes = {"first": (24, 3, 3, 3), "depthwise": (24, 1, 3, 3), "pointwise": (24, 24, 1, 1)}
    weights = {name: normal(*shape) / 4 for name, shape in shapes.items()} | {"head": normal(24, 12)}
    biases = {f"{name}_bias": normal(24, seed=seed) for seed, name in enumerate(shapes)}
    onnx.save(parse(BLOCK, **weights, **biases), source := tmp_path / "float.onnx")
    feed, path = {"x": normal(6, 3, 20, 20)}, tmp_path / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, reduce_range=True)
    else:
        layout, activations = quantization.QuantFormat[form.split()[0]], quantization.QuantType[form.split()[1]]
        settings = {"per_channel": True, "reduce_range": True, "activation_type": activations}  # so nothing saturates
        quantization.quantize_static(source, path, OneBatch(feed), layout, **settings)
    found, expected = run(onnx.load(path), feed, products=5), plainly(onnx.load(path), feed)
    # A tie that float32 breaks the other way moves a result by one step.
    assert np.mean(np.isclose(found, expected, 1e-4)) > 0.9 and np.abs(found - expected).max() < np.ptp(expected) / 120
    assert run.kinds.count("QuantizeLinear") <= 3 and "Add" not in run.kinds


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_an_epilogue_rounds_ties_to_even_and_saturates(dtype):
    x = np.float32([*np.arange(-300, 300) / 4, 1e30, -1e30, np.inf, -np.inf])[:, None]
    text = f"g (float[m, 1] x) => ({dtype}[m, 9] y) {{ p = MatMul(x, w) y = QuantizeLinear(p, scale, zero) }}"
    model = parse(text, w=np.ones((1, 9), np.float32), scale=np.float32(0.5), zero=np.array(7, dtype))
    np.testing.assert_array_equal(run(model, {"x": x}), plainly(model, {"x": x}))
    assert "QuantizeLinear" not in run.kinds
