"""Sessions and trainers on inputs whose sizes keep changing."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import suture
from suture.runtime.dispatch.history import capacity_for
from tests.lowering.specialize.models import STYLES, classifier, decoder
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime


def decode(model, run, prompt, steps):
    """Feeds the cache back, and checks each step against onnxruntime."""
    ids, empty = np.arange(2 * prompt).reshape(2, prompt) % 11, np.zeros((2, 2, 0, 8), np.float32)
    outputs = {"k": empty, "v": empty}
    for total in range(prompt, prompt + steps):
        feed = {"ids": ids, "mask": np.ones((2, total), np.int64), "past_k": outputs["k"], "past_v": outputs["v"]}
        outputs = run(feed)
        expected = run_onnxruntime(model, jax.tree.map(np.asarray, feed))
        assert_same_outputs(outputs, expected, rtol=1e-4, atol=1e-4)
        ids = expected["logits"][:, -1:].argmax(-1)
    return outputs


def batch_of(length, rows=3):
    mask = (np.arange(length) < np.linspace(length, 1, rows)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(length).integers(0, 11, mask.shape), "mask": mask}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_a_growing_cache_compiles_once_for_each_doubling(style):
    model = decoder(style)
    session = suture.compile(model)
    outputs = decode(model, lambda feed: dict(zip(["logits", "k", "v"], session.run(None, feed))), 120, 20)
    assert session.compile_count == 3  # the prompt, up to 128 and up to 256
    assert outputs["k"].flags.writeable and outputs["k"].flags.c_contiguous


def test_device_arrays_have_their_true_shapes_and_later_prompts_share_a_program():
    model = decoder("standard")
    session = suture.compile(model)
    for prompt in (5, 9, 12, 16):
        assert isinstance(decode(model, session, prompt, 4)["k"], jax.Array)
    assert session.compile_count == 3


def test_ragged_batches_share_a_few_programs_across_threads():
    model = classifier()
    session = suture.compile(model)

    def check(length):
        assert_same_outputs(session(batch_of(length)), run_onnxruntime(model, batch_of(length)), atol=1e-4)

    for length in (20, 21):
        check(length)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(17, 65)))
    assert session.compile_count <= 2 + 2  # up to 32 and up to 64


def test_errors_survive_padding():
    session = suture.compile(classifier())
    for length in (3, 4, 5):
        session(batch_of(length))
    with pytest.raises(suture.SutureError, match="index 11 is out of range"):
        session(batch_of(6) | {"ids": np.full((3, 6), 11)})
    with pytest.raises(suture.SutureError, match="cannot take"):
        session(batch_of(6) | {"mask": np.ones((3, 7), np.int64)})
    session(batch_of(299))  # its capacity is past the end of the table of positions
    with pytest.raises(suture.SutureError, match="cannot take"):
        session(batch_of(301))


def test_a_model_that_cannot_be_padded_runs_at_exact_shapes(caplog):
    text = "g (float[N,4] x) => (float[2,4] y) { h = MatMul(x, w)  y, at = TopK<axis=0>(h, k) }"
    model = parse(text, w=normal(4, 4), k=[2])
    session = suture.compile(model)
    with caplog.at_level(logging.INFO, "suture"):
        for rows in range(3, 9):
            assert_same_outputs(session({"x": normal(rows, 4)}), run_onnxruntime(model, {"x": normal(rows, 4)}))
    assert session.compile_count == 6
    assert caplog.text.count("padding is not provably safe: the TopK node") == 1


def test_a_switch_between_branches_is_compiled_in():
    text = """g (float[N,4] x, bool[1] flag) => (float[N,4] y) { y = If(flag) <
        then_branch = a () => (float[N,4] p) { h = MatMul(x, w)  p = Softmax<axis=0>(h) },
        else_branch = b () => (float[N,4] q) { q = MatMul(x, w) }> }"""
    model = parse(text, w=normal(4, 4))
    session = suture.compile(model)
    for rows in range(9, 17):
        feed = {"x": normal(rows, 4), "flag": np.array([rows % 2 == 0])}
        assert_same_outputs(session(feed), run_onnxruntime(model, feed))
    assert session.compile_count == 2 + 2


def test_deterministic_results_do_not_depend_on_earlier_calls():
    session = suture.compile(classifier(), deterministic=True)
    for length in range(9, 13):
        session(batch_of(length))
    assert session.compile_count == 4


@pytest.mark.slow
def test_training_on_ragged_batches_equals_training_at_exact_shapes():
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.05)}
    padded, exact = (suture.Trainer(classifier(), deterministic=flag, **options) for flag in (False, True))
    for length in (9, 10, 11, 13, 14):
        losses = [trainer.step(batch_of(length), np.array([1, 5, 2])) for trainer in (padded, exact)]
        np.testing.assert_allclose(*losses, rtol=1e-4)
    assert_same_outputs(padded.parameters, {name: np.asarray(w) for name, w in exact.parameters.items()}, atol=1e-5)
    assert exact.compile_count - padded.compile_count == 2


def test_capacities_are_few_and_close():
    assert len({capacity_for(length) for length in range(2, 513)}) == 19
    assert all(length <= capacity_for(length) <= max(length + 15, length * 1.25) for length in range(2, 5000))
