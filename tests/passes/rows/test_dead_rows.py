import dataclasses

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.graph.attention import ATTENTION
from suture.passes import Gradient, Pipeline
from suture.passes.cpu import trim_activations
from suture.passes.training.recompute import REPEATS
from suture.runtime.dispatch.tuning import Tuner
from suture.runtime.platforms import PLATFORMS
from tests.passes.rows.support import CPU, GPU, GPU_FOR_LONG, TARGETS, Packed, padded, with_loss
from tests.passes.rows.transformer import HEADS, LAYERS, LENGTH, LOWEST, MASKS, VOCABULARY, transformer
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

BATCH = 4


@pytest.fixture(autouse=True, scope="module")
def tune_small_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trim_activations, "_MIN_SIZE", 0)
        for name, platform in PLATFORMS.items():
            patch.setitem(PLATFORMS, name, dataclasses.replace(platform, packing_flops=0, compile_seconds=(0, 0)))
        yield


@st.composite
def batches(draw):
    """Each sequence is padded on the right or left, has holes, is full, or has no token at all."""
    is_plain = draw(st.booleans())
    lengths = st.lists(st.integers(is_plain, LENGTH // 2), min_size=BATCH, max_size=BATCH)
    feed = padded(draw(lengths), draw(st.integers(0, 9)))
    for row in () if is_plain else feed["mask"]:
        shuffled = np.random.default_rng(draw(st.integers(0, 9))).permutation(row)
        row[:] = draw(st.sampled_from([row, row, row[::-1].copy(), shuffled, 1]))
    return feed


@st.composite
def models(draw, heads=tuple(HEADS)):
    masking, layer = draw(st.sampled_from(list(MASKS))), draw(st.sampled_from(LAYERS))
    # onnxruntime's Attention takes the lowest number for -inf, and ONNX's definition does not.
    strengths = [-1e9, -5.0] if layer == "op" else [LOWEST, -1e9, -5.0]
    low = draw(st.sampled_from(strengths + ([] if masking == "additive" else [-np.inf])))
    flags, window = (draw(st.booleans()), draw(st.booleans())), draw(st.sampled_from([LENGTH, 3]))
    return draw(st.sampled_from(heads)), masking, low, *flags, layer, 2, window


def some_capacities(data, planner, feed):
    """Mostly the least, since those leave the least room for a mistake."""
    choices = (
        [size, size, size, (size + limit) // 2, limit] for size, limit in zip(planner.need(feed).sizes, planner.limits)
    )
    return tuple(data.draw(st.sampled_from(each)) for each in choices)


@settings(max_examples=16)
@given(models(), batches(), st.sampled_from(TARGETS), st.data())
def test_any_capacities_that_fit_match_onnxruntime(form, feed, target, data):
    model = transformer(*form)
    packed = Packed(model, feed, target)
    found = packed.run(feed, some_capacities(data, packed.planner, feed))
    assert_same_outputs(found, run_onnxruntime(model, feed), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@settings(max_examples=5)
@given(models(heads=("first", "last", "mean", "attended")), batches(), st.sampled_from(TARGETS), st.data())
def test_gradients_match_those_on_all_rows(form, feed, target, data):
    model = transformer(*form)
    wrt = [each.name for each in model.graph.initializer if each.name in ("embedding", "wo0", "slopes", "offsets")]
    seed = {"y_grad": normal(*run_onnxruntime(model, feed)["y"].shape)}
    expected = run_onnxruntime(Pipeline([Gradient(of="y", wrt=wrt)]).run(model), feed | seed)
    packed = Packed(model, feed, target, wrt=wrt)
    found = packed.run(feed | seed, some_capacities(data, packed.planner, feed))
    assert_same_outputs(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("head", "causal"), [("first", False), ("tokens", True)])
def test_a_training_step_matches_one_on_all_rows(head, causal, monkeypatch):
    feed, rng = padded([3, 7, 2, 5]), np.random.default_rng(0)
    labels = rng.integers(0, 8, feed["ids"].shape if head == "tokens" else BATCH)
    if head == "tokens":
        labels[(feed["mask"] == 0) | (rng.random(labels.shape) < 0.5)] = -100

    def step():
        trainer = suture.Trainer(transformer(head, causal=causal), loss="cross_entropy", optimizer=optax.sgd(1.0))
        return {
            name: np.asarray(value)
            for name, value in ({"loss": trainer.step(feed, labels)} | dict(trainer.parameters)).items()
        }

    found = step()
    monkeypatch.setattr(Tuner, "tune", lambda *arguments: None)
    assert_same_outputs(found, step(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (("first",), "[16/64,4/64] attention=[6x6,1x6]"),
        (("first", "selected", -np.inf), "[16/64,4/64] attention=[6x6,1x6]"),
        (("first", "filled", LOWEST, False, True), "[16/64,4/64] attention=[6x6,1x6]"),
        (("last", "additive", LOWEST, True), "[16/64,4/64] attention=[6x6]"),
        (("mean",), "[16/64] attention=[6x6]"),
        (("attended",), "[16/64] attention=[6x6]"),
        *((("mean", "filled", LOWEST, False, False, layer), "[16/64] attention=[6x6]") for layer in LAYERS[1:]),
        (("first", "additive", -1e4), "[4/64] attention=[1x16]"),
        (("tokens",), "[16/64] attention=[16x6]"),  # the keys and values alone
        (("tokens", "additive", -1e4), None),
    ],
)
def test_only_rows_that_are_proved_dead_go(form, expected):
    feed = padded([3, 5, 2, 6])
    packed = Packed(transformer(*form), feed)
    found = packed.describe(packed.planner.need(feed).sizes)
    assert found == (f"eliminate-dead-rows{{rows={expected}}}" if expected else "")


@pytest.mark.parametrize(("target", "name"), [(GPU, "bins"), (GPU_FOR_LONG, "lengths")])
@pytest.mark.parametrize(("causal", "window"), [(False, LENGTH), (True, LENGTH), (True, 3)])
@pytest.mark.slow
def test_right_padding_needs_no_mask_of_the_models_own(target, name, causal, window):
    model, feed = transformer("mean", causal=causal, layer="rotary groups", window=window), padded([3, 9, 0, 6, 7, 1])
    packed = Packed(model, feed, target)
    sizes = packed.planner.need(feed).sizes
    attentions = [node for node in packed.graph(sizes).graph.nodes if node.kind == ATTENTION]
    assert name in packed.describe(sizes) and [node.attrs["grouped"] for node in attentions] == [1, 1]
    assert_same_outputs(packed.run(feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-4)
    feed["mask"][1, 0] = 0
    assert name not in packed.describe(packed.planner.need(feed).sizes)


def test_rows_stay_packed_through_attention():
    feed = padded([3, 9, 2, 6, 7, 1])

    def moves(layers):
        packed = Packed(transformer("mean", causal=True, layer="rotary groups", layers=layers), feed, GPU)
        return sum(node.kind == "suture.MoveRows" for node in packed.graph(packed.planner.need(feed).sizes).graph.nodes)

    assert moves(2) == moves(5)


def test_dropout_stays_in_the_bins_and_is_drawn_anew():
    model, feed = transformer("mean", layer="dropout"), padded([3, 9, 2, 6, 7, 1])
    packed = Packed(model, feed, GPU, wrt=["wv0"])
    need = packed.planner.need(feed)
    assert "bins" in packed.describe(need.sizes)
    graph, seed = packed.graph(need.sizes), normal(6, 8)
    feed |= need.feed(need.sizes) | {"y_grad": seed}
    session = suture.compile(graph, pipeline="", seed=0)
    first, second = session(feed), session(feed)
    assert not np.allclose(first["y"], second["y"])

    def total(change):  # a new session repeats the first draw
        weights = {"wv0": graph.initializers["wv0"].values + change}
        return (np.asarray(suture.compile(graph, pipeline="", seed=0, initializers=weights)(feed)["y"]) * seed).sum()

    step = normal(8, 8) * 1e-3
    np.testing.assert_allclose((first["wv0_grad"] * step).sum(), (total(step) - total(-step)) / 2, rtol=2e-2)


def test_recomputing_keeps_only_the_mask_of_a_dropout(tmp_path):
    options = {"loss": "cross_entropy", "recompute": True, "dump_dir": tmp_path}
    assert np.isfinite(
        suture.Trainer(transformer("mean", layer="dropout"), **options).step(padded([3, 2]), np.arange(2))
    )
    assert "eliminate-dead-rows{rows=[8/32]" in (tmp_path / "tuned-00" / "summary.txt").read_text()
    (path,) = tmp_path.glob("tuned-00/*recompute.onnx")
    assert any(node.kind == "Softmax" and REPEATS in node.metadata for node in suture.load(path).graph.nodes)


def test_ignored_labels_and_the_tail_under_a_causal_mask_go():
    feed = padded([LENGTH] * BATCH)
    feed["labels"] = np.full_like(feed["ids"], -100)
    feed["labels"][:, 2:4] = 1
    planner = Packed(with_loss(transformer("tokens", causal=True)), feed).planner
    assert sorted(planner.need(feed).sizes) == [4, 8, 16]


def test_ragged_batches_share_a_handful_of_executables(monkeypatch):
    for name, platform in PLATFORMS.items():
        monkeypatch.setitem(PLATFORMS, name, dataclasses.replace(platform, compile_seconds=(1e-3, 0)))
    model, rng = transformer("first"), np.random.default_rng(0)
    session = suture.compile(model)
    for seed in range(60):
        feed = padded(rng.integers(3, 11, BATCH), seed)
        assert_same_outputs(session(feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-4)
    assert session.compile_count <= 6


def test_a_bad_index_in_a_dead_row_is_still_an_error():
    feed = padded([3, 5, 2, 6])
    feed["ids"][0, -1] = VOCABULARY
    with pytest.raises(suture.SutureError, match="out of range"):
        suture.compile(transformer("first"))(feed)


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e37])
@pytest.mark.slow
def test_one_example_never_spoils_another(target, value):
    model, feed = transformer("first", layer="op", masking="filled"), padded([5, 3, 2, 6, 4, 4, 1, 7])
    feed["ids"] = feed["ids"] % (VOCABULARY - 1) + 1
    feed["ids"][0, 1] = 0
    model = suture.load(model)
    table = model.initializers["embedding"].values.copy()
    table[0] = value
    model.initializers["embedding"].values = table
    packed = Packed(model, feed, target)
    assert ("bins" in packed.describe(packed.planner.need(feed).sizes)) == (target is GPU)
    found = packed.run(feed)["y"]
    np.testing.assert_allclose(found[1:], run_onnxruntime(model, feed)["y"][1:], 1e-4, 1e-4)
    assert np.isfinite(value) or np.isnan(found[0]).all()


@pytest.mark.parametrize(
    "unsafe",
    [
        "size = ReduceL2(step, last) unit = Div(step, size)",
        "square = Mul(step, step) unit = Log(square)",
        "square = Mul(step, step) size = ReduceSum(square, last) root = Sqrt(size) unit = Div(step, root)",
    ],
)
def test_a_dead_row_makes_no_nan_forward_or_backward(unsafe):
    text = f"""g (float[4,16,8] x, float[4,15,1] mask) => (float[4,8] y) {{
        h = MatMul(x, w) later = Slice(h, one, end, one) earlier = Slice(h, zero, last, one) step = Sub(later, earlier)
        {unsafe} kept = Mul(unit, mask) y = ReduceSum<keepdims = 0>(kept, one)
    }}"""
    model = parse(text, w=normal(8, 8), zero=[0], one=[1], end=[16], last=[-1])
    feed = {"x": normal(4, 16, 8), "mask": padded([3, 5, 2, 6])["mask"][:, 1:, None].astype(np.float32)}
    packed, seed = Packed(model, feed, wrt=["w"]), {"y_grad": normal(4, 8)}
    assert packed.planner.need(feed).sizes == (16,)
    expected = run_onnxruntime(Pipeline([Gradient(of="y", wrt=["w"])]).run(model), feed | seed)
    assert_same_outputs(packed.run(feed | seed, (24,)), expected, rtol=1e-3, atol=1e-3)
