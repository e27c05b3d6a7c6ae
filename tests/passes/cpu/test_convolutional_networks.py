"""What a CPU does to large convolutional networks: Winograd's method, prepared filters and the loop over the batch."""

import gc

import numpy as np
import onnx
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture import passes
from suture.graph import infer_types
from suture.passes import prepare_weights
from suture.passes.cpu import channels_last, loop_over_batch
from tests.support import assert_same_outputs, normal, op_types, parse, relative_error, run_onnxruntime

pytestmark = pytest.mark.usefixtures("tune_small_networks")


@pytest.fixture(scope="module")
def tune_small_networks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(channels_last, "_MIN_WINOGRAD_CHANNELS", 1)
        patch.setattr(channels_last, "_MIN_WINOGRAD_POSITIONS", 1)
        patch.setattr(loop_over_batch, "_MIN_PART_BYTES", 1000)
        patch.setattr(loop_over_batch, "_MIN_ROWS", 1)
        patch.setattr(loop_over_batch, "_MAX_CORES", 1 << 16)
        yield


def compiled(model, **options):
    return suture.compile(model, device="cpu", **options)


def last_listing(folder):
    return max((folder / "tuned-00").glob("[0-9]*.txt")).read_text()


@st.composite
def convolutions(draw):
    sizes = [draw(st.integers(4, 9)) for _ in range(2)]
    pads = draw(st.lists(st.integers(0, 3), min_size=4, max_size=4))
    padding = draw(st.sampled_from([f"pads = {pads}", 'auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"']))
    text = f"g (float{[2, 3, *sizes]} x) => (float[?, ?, ?, ?] y) {{ y = Conv<{padding}>(x, w) }}"
    return parse(text, w=normal(5, 3, 3, 3)), {"x": normal(2, 3, *sizes)}


@settings(max_examples=10)
@given(convolutions(), st.booleans())
def test_winograds_method_and_its_gradient_match_onnxruntime(convolution, is_trained):
    model, feed = convolution
    if is_trained:
        model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [5, 3, 3, 3]))
    feed["y_grad"] = normal(*run_onnxruntime(model, feed)["y"].shape)
    gradient = passes.Gradient(wrt=["w", "x"])
    moved = passes.Pipeline([infer_types, passes.ChannelsLast(), gradient]).run(model)
    assert any(node.attrs.get("tiled") for node in moved.graph.nodes)
    expected = run_onnxruntime(passes.Pipeline([gradient]).run(model), feed)
    assert_same_outputs(compiled(moved)(feed), expected, rtol=1e-4, atol=1e-4)


def test_winograds_method_rounds_no_worse_than_the_plain_sum():
    x, w = normal(1, 128, 16, 16), normal(64, 128, 3, 3)
    network = parse("g (float[1, 128, 16, 16] x) => (float[1, 64, 14, 14] y) { y = Conv(x, w) }", w=w)
    windows = np.lib.stride_tricks.sliding_window_view(x[0], (3, 3), (1, 2))
    terms = np.einsum("chwij,ocij->cijohw", windows, w, dtype=np.float64).reshape(-1, 1, 64, 14, 14)
    exact = terms.sum(0)
    plain = sum(terms.astype(np.float32))  # a library's order of summing, and so its error, depends on the processor
    assert relative_error(compiled(network)({"x": x})["y"], exact) < relative_error(plain, exact)


# The first ones treat each image by itself, and the others do not.
MIDDLES = [
    "m = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)",
    "m = BatchNormalization(r, bias, bias, bias, variance)",
    "m = Add(r, c)",
    "p = GlobalAveragePool(r) m = Mul(r, p)",
    "p = Concat<axis = 1>(r, c) m = Conv(p, narrow)",
    "p = ReduceMean(r, first) m = Sub(r, p)",
    "m = Mul(r, each)",
    "m = Softmax<axis = 0>(r)",
    "m = Slice(r, last, before, first, last)",
    "p = Concat<axis = 0>(r, c) m = Slice(p, two, six)",
    "m = Transpose<perm = [1, 0, 2, 3]>(r)",
]


def network(middle="m = Identity(r)"):
    weights = {"v": normal(4, 4, 3, 3) / 4, "w": normal(4, 4, 3, 3, seed=1) / 4, "point": normal(4, 4, 1, 1)}
    weights |= {
        "narrow": normal(4, 8, 1, 1),
        "bias": normal(4),
        "variance": np.ones(4, "f"),
        "each": normal(4, 1, 1, 1),
    }
    weights |= {"first": [0], "last": [-1], "before": [-9], "two": [2], "six": [6]}
    text = f"""g (float[4, 4, 12, 12] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] r) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, v, bias)
        d = Conv(c, point)
        r = Tanh(d)
        {middle}
        n = Conv<pads = [1, 1, 1, 1]>(m, w)
        y = Conv<strides = [2, 2]>(n, v)
    }}"""
    return parse(text, **{name: value for name, value in weights.items() if name in text})


FEED = {"x": normal(4, 4, 12, 12)}


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.slow
def test_a_loop_over_the_batch_changes_no_result(middle, tmp_path):
    model = network(middle)
    assert_same_outputs(compiled(model, dump_dir=tmp_path)(FEED), run_onnxruntime(model, FEED), rtol=1e-4, atol=1e-4)
    assert "Scan" in last_listing(tmp_path) and "= suture.ArrangeFilters" not in last_listing(tmp_path)


def test_the_rearranged_network_is_standard_onnx():
    moved = passes.Pipeline([infer_types, passes.ChannelsLast(), loop_over_batch.LoopOverBatch()]).run(network())
    assert "Scan" in op_types(moved)
    assert_same_outputs(run_onnxruntime(moved, FEED), run_onnxruntime(network(), FEED), rtol=1e-4, atol=1e-4)


def test_prepared_filters_are_shared_follow_a_swap_and_go_with_their_source():
    def prepared():
        gc.collect()
        return suture.weight_memory().prepared_bytes

    def weights(seed):
        return {name: normal(4, 4, size, size, seed=seed) for name, size in (("v", 3), ("w", 3), ("point", 1))}

    before, first = prepared(), compiled(network(), initializers=weights(71))
    first(FEED)
    one = prepared() - before
    second = compiled(network(), initializers=weights(71))
    second(FEED)
    assert prepared() - before == one > 0

    second.update_initializers(weights(72))
    changed = suture.load(network())
    for name, values in weights(72).items():
        changed.initializers[name].values = values
    assert_same_outputs(second(FEED), run_onnxruntime(changed, FEED), rtol=1e-4, atol=1e-3)
    assert prepared() - before == 2 * one
    del first, second
    assert prepared() == before


def test_filters_past_the_limit_are_rearranged_in_each_call(monkeypatch, tmp_path):
    monkeypatch.setattr(prepare_weights, "MAX_PREPARED_BYTES", 1100)
    found = compiled(network(), dump_dir=tmp_path)(FEED)
    assert_same_outputs(found, run_onnxruntime(network(), FEED), rtol=1e-4, atol=1e-4)
    assert ".prepared" in last_listing(tmp_path) and "= suture.ArrangeFilters" in last_listing(tmp_path)


def test_a_trainer_predicts_with_its_current_filters_beside_frozen_ones():
    trainer = suture.Trainer(network(), suture.passes.Loss("mse", of="y"), optax.sgd(0.01), ["w"], device="cpu")
    for _ in range(2):
        trainer.step(FEED, normal(4, 4, 5, 5))
        assert_same_outputs(trainer.predict(FEED), run_onnxruntime(trainer.to_model(), FEED), rtol=1e-4, atol=1e-4)
