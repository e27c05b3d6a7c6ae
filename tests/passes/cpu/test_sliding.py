import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.cpu.processors import needs_kernels, run
from tests.support import normal, parse, relative_error, run_onnxruntime

pytestmark = needs_kernels


def network(ops, x, **weights):
    return parse(f"g (float{list(x.shape)} x) => (float[{', '.join('abcd'[: x.ndim])}] y) {{ {ops} }}", **weights)


def agrees_on_any_window(data, processor, groups, inputs, outputs):
    rank = data.draw(st.integers(1, 2))

    def draw(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    x, w = normal(2, groups * inputs, *draw(9, 24)), normal(groups * outputs, inputs, *draw(1, 5))
    geometry = f"group={groups}, strides={draw(1, 3)}, dilations={draw(1, 2)}, pads={draw(0, 4, 2 * rank)}"
    model = network(f"c = Conv<{geometry}>(x, w, bias) y = HardSwish(c)", x, w=w, bias=normal(len(w)))
    assert relative_error(run(model, {"x": x}, processor), run_onnxruntime(model, {"x": x})["y"]) < 1e-6
    assert "HardSwish" not in run.kinds


@pytest.mark.parametrize(
    ("processor", "groups", "inputs", "outputs"), [("avx2", 141, 1, 1), ("avx512", 19, 1, 1), ("avx2", 7, 3, 24)]
)
@settings(max_examples=3)
@given(st.data())
def test_convolutions_of_groups(processor, groups, inputs, outputs, data):
    agrees_on_any_window(data, processor, groups, inputs, outputs)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.data(),
    st.sampled_from(["avx2", "avx512"]),
    st.integers(4, 300).map(lambda groups: (groups, 1, 1))
    | st.tuples(st.integers(2, 9), st.integers(1, 40), st.integers(1, 32).map(lambda count: 4 * count)),
)
def test_convolutions_of_any_groups(data, processor, channels):
    agrees_on_any_window(data, processor, *channels)


@pytest.mark.parametrize(("shape", "kernel"), [((1, 24, 150, 410), (7, 3)), ((2, 40, 9000), (31,))])
def test_an_image_of_many_tiles(shape, kernel):
    x = normal(*shape)
    ops = f'c = Conv<group={shape[1]}, auto_pad="SAME_LOWER">(x, w) y = Add(c, x)'
    model = network(ops, x, w=normal(shape[1], 1, *kernel))
    assert relative_error(run(model, {"x": x}), run_onnxruntime(model, {"x": x})["y"]) < 1e-6


def test_a_nan_stays_in_its_group():
    x = normal(1, 8, 5, 5)
    x[0, 3, 0, 0] = np.nan
    found = run(network("y = Conv<group=4>(x, w)", x, w=normal(16, 2, 3, 3)), {"x": x})
    assert np.argwhere(np.isnan(found)).tolist() == [[0, channel, 0, 0] for channel in range(4, 8)]


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(8, 1, 2), (2, 3, 132), (2, 500, 4)])
def test_other_groups_are_left_to_xla(groups, inputs, outputs):
    x = normal(1, groups * inputs, 4, 4)
    model = network(f"y = Conv<group={groups}>(x, w)", x, w=normal(groups * outputs, inputs, 3, 3))
    assert relative_error(run(model, {"x": x}, products=0), run_onnxruntime(model, {"x": x})["y"]) < 5e-6


@pytest.mark.parametrize(
    ("geometry", "shape"),
    [
        ("kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]", (2, 3, 11, 16)),
        ("kernel_shape=[2, 3], strides=[2, 3], ceil_mode=1", (1, 3, 9, 10)),
        ('kernel_shape=[4], auto_pad="SAME_UPPER"', (1, 3, 30)),
    ],
)
def test_pools_of_maxima(geometry, shape):
    x, w = normal(*shape), normal(21, 3, *[1] * (len(shape) - 2))
    model = network(f"c = Conv(x, w, bias) y = MaxPool<{geometry}>(c)", x, w=w, bias=normal(21) - 9)
    assert relative_error(run(model, {"x": x}, products=2), run_onnxruntime(model, {"x": x})["y"]) < 1e-6
    x.flat[0] = np.nan
    assert np.isnan(run(model, {"x": x}, products=2)[0].reshape(21, -1)[:, 0]).all()


@pytest.mark.parametrize("groups", [1, 12])
def test_a_norm_that_the_exporter_did_not_fold_joins_the_epilogue(groups):
    x, tables = normal(2, 12, 6, 5), {name: normal(12, seed=k) for k, name in enumerate(("scale", "bias", "mean"))}
    ops = f"""c = Conv<group={groups}>(x, w)
        n = BatchNormalization<epsilon=0.1>(c, scale, bias, mean, variance) y = PRelu(n, slope)"""
    model = network(
        ops, x, w=normal(12, 12 // groups, 3, 3), variance=normal(12) ** 2, slope=normal(12, 1, 1), **tables
    )
    assert relative_error(run(model, {"x": x}), run_onnxruntime(model, {"x": x})["y"]) < 1e-6
    assert not {"BatchNormalization", "Sub", "PRelu"} & set(run.kinds)
