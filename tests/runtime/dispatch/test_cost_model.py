"""Which executables get compiled, and when."""

import dataclasses
import threading
from collections import Counter

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import suture
from benchmarks import graphs
from benchmarks.host import chosen_programs, mrpc_like
from suture.runtime.compile.compiler import Compiler
from suture.runtime.dispatch.ledger import Ledger, fits
from suture.runtime.platforms import PLATFORMS
from tests.passes.rows.transformer import VOCABULARY, transformer
from tests.runtime.training.models import assert_identical
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

W = normal(4, 4)


def linear():
    return parse("g (float[batch, length, 4] x) => (float[batch, length, 4] y) { y = MatMul(x, w) }", w=W)


def text(lengths, seed=0):
    mask = (np.arange(16) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(seed).integers(0, VOCABULARY, mask.shape), "mask": mask}


@pytest.fixture
def costs(monkeypatch):
    """Makes small models count as slow ones."""

    def change(flops_per_second, compile_seconds):
        for name, platform in PLATFORMS.items():
            figures = {"flops_per_second": {"float32": flops_per_second}, "compile_seconds": (compile_seconds, 0)}
            monkeypatch.setitem(PLATFORMS, name, dataclasses.replace(platform, packing_flops=0, **figures))

    return change


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=40), st.integers(1, 300))
def test_a_foreseen_run_fits_and_no_further_executable_would_pay(needs, price):
    def total(held):
        return price * len(held) + 3 * sum(min(np.prod(each) for each in held if fits(need, each)) for need in needs)

    ledger = Ledger()
    ledger.foresee((9, 9), Counter(needs), 3, np.prod, price)
    assert total(ledger.held) <= min(total([*ledger.held, need]) for need in needs)
    assert total(ledger.held) <= total([(9, 9)])


def test_an_executable_is_proposed_once_its_compile_has_been_lost():
    ledger = Ledger([(10,)], is_foreseen=True)
    assert [ledger.note((6,), (10,), sum, 14) for _ in range(4)] == [None, None, None, (6,)]


@pytest.mark.parametrize("flops_per_second", [2e11, 1e6], ids=["a light model", "a heavy one"])
@pytest.mark.slow
def test_a_server_stops_compiling(costs, flops_per_second):
    costs(flops_per_second, 0.07)
    session, rng = suture.compile(linear()), np.random.default_rng(0)
    for _ in range(1500):
        x = np.ones((rng.integers(1, 33), rng.integers(2, 513), 4), np.float32)
        (y,) = session.run(None, {"x": x})
        assert y.shape == x.shape and np.allclose(y[-1, -1], W.sum(0), atol=1e-5)
    session.wait()
    assert session.compile_count <= 24
    assert (session.compile_count > 12) == (flops_per_second == 1e6)


def test_a_call_that_fits_is_answered_while_a_tighter_executable_compiles(costs, monkeypatch):
    costs(2e6, 0.1)
    model, short = transformer("first"), text([2, 3, 1, 2])
    session, release, compile_, threads = suture.compile(model), threading.Event(), Compiler.compile, []
    session(text([16] * 4))

    def held_up(self, *arguments, **options):
        threads.append(threading.current_thread())
        release.wait()
        return compile_(self, *arguments, **options)

    monkeypatch.setattr(Compiler, "compile", held_up)
    for _ in range(30):
        assert_same_outputs(session(short), run_onnxruntime(model, short), rtol=1e-4, atol=1e-4)
    assert session.compile_count == 1
    release.set()
    session.wait()
    assert_same_outputs(session(short), run_onnxruntime(model, short), rtol=1e-4, atol=1e-4)
    assert session.compile_count == 2 and threading.main_thread() not in threads


def test_deterministic_bits_follow_from_the_call_alone(costs):
    costs(2e6, 0.1)
    fresh, used = (suture.compile(transformer("first"), deterministic=True, seed=k) for k in range(2))
    expected = np.asarray(fresh(text([2, 3, 1, 2]))["y"])
    for lengths in ([16] * 4, [9, 9, 9, 9], *[[2, 3, 1, 2]] * 20):
        found = used(text(lengths))["y"]
    np.testing.assert_array_equal(found, expected)


def test_shapes_that_were_prepared_need_no_compile():
    session = suture.compile(linear())
    session.prepare({"x": (3, 5, 4)}, {"batch": 2, "length": 7}, {"x": normal(6, 9, 4)})
    for shape in ((2, 7, 4), (6, 9, 4), (3, 5, 4)):
        np.testing.assert_allclose(session({"x": normal(*shape)})["y"], normal(*shape) @ W, atol=1e-5)
    assert session.compile_count == 3


def test_a_range_that_was_prepared_needs_no_compile():
    session = suture.compile(linear())
    session.prepare({"batch": 1, "length": 20}, {"batch": 20, "length": 20}, up_to=True)
    for shape in ((20, 20, 4), (1, 2, 4), (7, 7, 4), (19, 3, 4), (1, 17, 4), (2, 20, 4)):
        np.testing.assert_allclose(session({"x": normal(*shape)})["y"], normal(*shape) @ W, atol=1e-5)
    assert session.compile_count == 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_prepared_step_trains_nothing_and_needs_no_compile(accumulate):
    trainer = suture.Trainer(linear(), "mse", optax.sgd(0.1), accumulate=accumulate)
    trainer.prepare({"x": normal(2, 3, 4)}, normal(2, 3, 4))
    assert_identical(trainer.parameters, {"w": W})
    before = trainer.compile_count
    trainer.step({"x": normal(2, 3, 4)}, normal(2, 3, 4))
    trainer.flush()
    assert trainer.compile_count == before > 0


@pytest.mark.slow
def test_a_resumed_run_chooses_as_an_unbroken_one(costs, tmp_path):
    costs(2e6, 0.1)
    rng = np.random.default_rng(0)
    batches = [(text(rng.integers(1, high, 4), high), np.arange(4)) for high in (17, 17, 4, 4, 4, 4, 4, 4, 4, 4)]
    whole, resumed = (suture.Trainer(transformer("first"), optimizer=optax.sgd(0.1)) for _ in range(2))
    for index, each in enumerate(batches):
        whole.step(*each)
        if index == 2:
            whole.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    for each in batches[3:]:
        resumed.step(*each)
    assert whole.compile_count > 1
    assert_identical(resumed.parameters, whole.parameters)


@pytest.mark.slow
def test_a_short_last_batch_shares_the_executable_where_a_compile_is_slow(costs):
    def train(compile_seconds):
        costs(1e12, compile_seconds)
        trainer = suture.Trainer(transformer("first"), optimizer=optax.sgd(0.1))
        data = suture.Dataset(text(np.random.default_rng(0).integers(1, 17, 11)), np.arange(11) % 4)
        suture.fit(trainer, data, batch_size=4, epochs=2, progress=False)
        return trainer.compile_count, jax.device_get(trainer.parameters)

    (padded_count, padded), (exact_count, exact) = train(10), train(0.5)
    assert padded_count == 1 < exact_count
    assert_same_outputs(padded, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("h100")
@pytest.mark.parametrize(("size", "precision", "most"), [(8, "bfloat16", 1), (8, "float32", 2), (64, "bfloat16", 2)])
def test_three_epochs_like_mrpc_on_an_h100(size, precision, most):
    assert 1 <= chosen_programs(graphs.roberta(), mrpc_like(3668), size, 3, precision) <= most
