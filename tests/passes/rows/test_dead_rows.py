import dataclasses

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.passes.cpu import trim_activations
from suture.runtime.dispatch.tuning import Tuner
from suture.runtime.platforms import PLATFORMS
from tests.passes.rows.transformer import HEADS, LOWEST, MASKS, VOCABULARY, transformer
from tests.support import assert_same_outputs, run_onnxruntime

BATCH, LENGTH = 4, 16


@pytest.fixture(autouse=True, scope="module")
def tune_small_models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trim_activations, "_MIN_SIZE", 0)
        for name, platform in PLATFORMS.items():
            patch.setitem(PLATFORMS, name, dataclasses.replace(platform, packing_flops=0, compile_seconds=(0, 0)))
        yield


def padded(lengths, seed=0):
    ids = np.random.default_rng(seed).integers(0, VOCABULARY, (len(lengths), LENGTH))
    return {"ids": ids, "mask": (np.arange(LENGTH) < np.array(lengths)[:, None]).astype(np.int64)}


@st.composite
def batches(draw):
    """Each sequence is padded on the right or left, has holes, is full, or has no token at all."""
    feed = padded(draw(st.lists(st.integers(0, LENGTH // 2), min_size=BATCH, max_size=BATCH)), draw(st.integers(0, 9)))
    for row in feed["mask"]:
        shuffled = np.random.default_rng(draw(st.integers(0, 9))).permutation(row)
        row[:] = draw(st.sampled_from([row, row, row[::-1].copy(), shuffled, 1]))
    return feed


@st.composite
def forms(draw, heads=tuple(HEADS)):
    masking = draw(st.sampled_from(list(MASKS)))
    strengths = [LOWEST, -1e9, -5.0] + ([] if masking == "additive" else [-np.inf])
    flags = draw(st.booleans()), draw(st.booleans())
    return draw(st.sampled_from(heads)), masking, draw(st.sampled_from(strengths)), *flags


def packed_rows(folder):
    """The capacity of each set of rows, as the dump reports it."""
    summary = (folder / "tuned-00" / "summary.txt").read_text()
    found = summary.partition("rows=[")[2].partition("]")[0]
    return [int(pair.split("/")[0]) for pair in found.split(",") if pair]


@settings(max_examples=25)
@given(forms(), batches())
def test_outputs_match_onnxruntime(form, feed):
    model = transformer(*form)
    assert_same_outputs(suture.compile(model)(feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-4)


@settings(max_examples=8)
@given(forms(heads=("first", "mean", "attended", "tokens")), batches(), st.integers(0, 9))
def test_a_training_step_matches_one_on_all_rows(form, feed, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 8, feed["ids"].shape if form[0] == "tokens" else BATCH)
    if form[0] == "tokens":
        labels[(feed["mask"] == 0) | (rng.random(labels.shape) < 0.5)] = -100
        labels[0, 0] = 1
    if form[2] == -np.inf:
        feed["mask"][:, 0] = 1  # a softmax of nothing has no gradient

    def step():
        trainer = suture.Trainer(transformer(*form), loss="cross_entropy", optimizer=optax.sgd(1.0))
        return {"loss": trainer.step(feed, labels), **trainer.parameters}

    found = step()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tuner, "tune", lambda *arguments: None)
        expected = {name: np.asarray(value) for name, value in step().items()}
    assert_same_outputs(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (("first",), [16, 4]),
        (("first", "selected", -np.inf), [16, 4]),
        (("first", "filled", LOWEST, False, True), [16, 4]),
        (("last", "additive", LOWEST, True), [16, 4]),
        (("mean",), [16]),
        (("attended",), [16]),
        (("first", "additive", -1e4), [4]),
        (("tokens", "additive", -1e4), []),
    ],
)
def test_only_rows_that_are_proved_dead_go(form, expected, tmp_path):
    suture.compile(transformer(*form), dump_dir=tmp_path)(padded([3, 5, 2, 6]))
    assert set(packed_rows(tmp_path)) == set(expected)


def test_ignored_labels_and_the_tail_under_a_causal_mask_go(tmp_path):
    feed = padded([LENGTH] * BATCH)
    labels = np.full_like(feed["ids"], -100)
    labels[:, 2:4] = 1
    model = transformer("tokens", causal=True)
    suture.Trainer(model, loss="cross_entropy", optimizer=optax.sgd(1.0), dump_dir=tmp_path).step(feed, labels)
    assert sorted(packed_rows(tmp_path)) == [8, 16]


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
