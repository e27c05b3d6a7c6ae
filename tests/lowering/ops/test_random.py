from statistics import NormalDist

import jax
import numpy as np
import pytest

import suture
from suture.lowering import Program, Target
from suture.runtime.compile.compiler import Compiler
from suture.runtime.devices import choose_device
from suture.runtime.dispatch.call import Call
from suture.runtime.dispatch.executor import Executor
from tests.support import parse

ONES = np.ones((200, 200), np.float32)
DROPOUT = "g (float[n, m] x{}) => (float[n, m] y, bool[n, m] mask) {{ y, mask = Dropout(x, ratio, training) }}"


@pytest.mark.parametrize(
    ("node", "cdf"),
    [
        ("RandomNormal<shape = [5000], mean = 2.0, scale = 3.0>()", NormalDist(2, 3).cdf),
        ("RandomNormalLike(x)", NormalDist().cdf),
        ("RandomUniform<shape = [5000], low = -1.0, high = 3.0>()", lambda y: (y + 1) / 4),
        ("RandomUniformLike<dtype = 11>(x)", lambda y: y),
    ],
)
def test_distributions(node, cdf):
    (y,) = suture.compile(parse(f"g (float[5000] x) => (y) {{ y = {node} }}")).run(None, {"x": ONES.ravel()[:5000]})
    assert y.dtype == (np.float64 if "dtype" in node else np.float32)
    distance = abs(np.array([cdf(value) for value in sorted(y)]) - np.linspace(0, 1, len(y))).max()
    assert distance < 1.95 / len(y) ** 0.5  # Kolmogorov-Smirnov, at a level of 0.001


def test_bernoulli_and_multinomial():
    model = parse(
        "g (float[n, 3] p, float[1, 4] q) => (a, b) { a = Bernoulli(p) b = Multinomial<sample_size = 9000>(q) }"
    )
    logits = np.float32([[-np.inf, 0, np.log(3), -np.inf]])
    a, b = suture.compile(model).run(None, {"p": np.tile(np.float32([0, 0.3, 1]), (9000, 1)), "q": logits})
    np.testing.assert_allclose(a.mean(0), [0, 0.3, 1], rtol=0.06)
    np.testing.assert_allclose(np.bincount(b[0], minlength=4) / 9000, [0, 0.25, 0.75, 0], rtol=0.06)


def test_the_seed_decides_the_sequence_of_runs():
    model = parse("g () => (a, b) { a = RandomUniform<shape = [8]>() b = RandomUniform<shape = [8]>() }")
    sessions = [suture.compile(model, seed=seed) for seed in (1, 1, 2)]
    first, same, other = (np.array([session.run(None, {}) for _ in range(2)]) for session in sessions)
    assert (first == same).all()
    assert len(np.unique([first, other])) == 2 * first.size


def test_dropout_masks_are_independent():
    session = suture.compile(parse(DROPOUT.format(""), ratio=np.float32(0.25), training=True))
    (y, mask), (_, later) = (session.run(None, {"x": ONES}) for _ in range(2))
    np.testing.assert_allclose(y, mask / 0.75, rtol=1e-6)
    assert abs(mask.mean() - 0.75) < 0.007  # 3.3 standard deviations
    for other in (later, *(np.roll(mask, shift) for shift in (1, 2, 64, 200))):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.02


def test_dropout_that_is_off_draws_nothing():
    model = parse(DROPOUT.format(""), ratio=np.float32(0.25), training=False)
    assert not Program(suture.load(model)).is_random
    y, mask = suture.compile(model).run(None, {"x": ONES})
    assert (y == 1).all()
    assert mask.all()


def test_dropout_is_switched_by_a_fed_mode():
    session = suture.compile(parse(DROPOUT.format(", bool training"), ratio=np.float32(0.5), training=False))
    assert session({"x": ONES})["mask"].all()
    assert 0.48 < session({"x": ONES, "training": True})["mask"].mean() < 0.52


@pytest.mark.parametrize("carried", ["Identity(v)", "Concat<axis = 0>(r, v)"], ids=["rolled", "stepped"])
def test_each_iteration_draws_anew(carried):
    model = parse(
        f"""g (float[1] x) => (float[n] y, float[4, 1] all) {{
            y, all = Loop(four, "", x) <body = b (int64 i, bool c, float[k] v) => (bool go, float[m] u, float[1] r) {{
                go = Identity(c)
                r = RandomUniform<shape = [1]>()
                u = {carried}
            }}>
        }}""",
        four=np.int64(4),
    )
    assert len(np.unique(suture.compile(model)({"x": ONES[0, :1]})["all"])) == 4


@pytest.mark.parametrize(
    ("op", "mean", "deviation"),
    [("RandomNormalLike", 0, 1), ("RandomUniformLike", 0.5, 12**-0.5), ("Bernoulli", 0.25, 3**0.5 / 4)],
)
def test_float64_draws_work_under_a_32_bit_jit(op, mean, deviation):
    text = f"g (float[?] z) => (float[?] y) {{ x = Cast<to = 11>(z) r = {op}(x) y = Cast<to = 1>(r) }}"
    apply, params = suture.to_jax(parse(text))
    y = jax.jit(lambda z, key: apply(params, {"z": z}, key=key))(np.full(40_000, 0.25, "f"), jax.random.key(0))["y"]
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.02)


def test_a_gpus_dropout_masks_are_fair_and_independent_across_nodes_and_calls():
    text = "g (float[20000] x) => (float[20000] a, float[20000] b) { a = Dropout(x, r, on) b = Dropout(x, r, on) }"
    program = Program(suture.load(parse(text, r=np.float32(0.25), on=np.array(True))))
    executor = Executor(Compiler(choose_device(None), Target("gpu")))
    weights, feed = executor.hold({t.name: t.weight for t in program.weights}), {"x": np.ones(20000, "f")}
    runs = [executor.run(Call(program, feed), weights, np.array(key, np.uint32)) for key in ((0, 0), (0, 1), (1, 0))]
    kept = np.array([np.asarray(mask) > 0 for outputs in runs for mask in outputs.values()])
    np.testing.assert_allclose(kept.mean(1), 0.75, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(kept), np.eye(6), atol=0.03)
