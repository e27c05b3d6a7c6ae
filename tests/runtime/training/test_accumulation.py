import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.metrics import mean_loss
from suture.passes import Loss
from tests.runtime.training.models import assert_close
from tests.support import normal, parse

CONSTANTS = {"shares": np.float32([1, 5, 0.2]), "half": np.float32(0.5), "last": np.array([-1]), "zero": np.array(0)}
OWN_LOSSES = [
    "t = Transpose<perm = [0, 2, 1]>(h); loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(t, y)",
    "t = Transpose<perm = [0, 2, 1]>(h); p = LogSoftmax<axis = 1>(t); "
    "m = NegativeLogLikelihoodLoss<ignore_index = -100>(p, y, shares); s = Mul(m, half); "
    "a = Abs(w); penalty = ReduceMean<keepdims = 0>(a); loss = Add(s, penalty)",
    "e = ReduceSumSquare<keepdims = 0>(h, last); c = GreaterOrEqual(y, zero); k = Cast<to = 1>(c); p = Mul(e, k); "
    "s = ReduceSum<keepdims = 0>(p); count = ReduceSum<keepdims = 0>(k); loss = Div(s, count)",
]


def with_loss(body):
    lines, used = body.replace(";", "\n"), {name: value for name, value in CONSTANTS.items() if f" {name})" in body}
    text = f"g (float[n, t, 4] x, int64[n, t] y) => (float loss) {{ h = MatMul(x, w)\n {lines} }}"
    return parse(text, w=normal(4, 3), **used)


@pytest.mark.parametrize("body", OWN_LOSSES)
def test_a_loss_inside_the_model_weighs_batches_by_its_own_count(body):
    trainer = suture.Trainer(with_loss(body), "loss", trainable="w", accumulate=3)

    @settings(max_examples=5)
    @given(st.lists(st.integers(0, 5), min_size=6, max_size=6).filter(any))
    def check(lengths):
        x, y = (
            normal(6, 5, 4),
            np.where(np.arange(5) < np.array(lengths)[:, None], np.arange(30).reshape(6, 5) % 3, -100),
        )
        whole, expected = trainer.evaluate({"x": x}, y), trainer.compute_gradients({"x": x}, y)
        np.testing.assert_allclose(mean_loss(trainer, suture.Dataset({"x": x}, y), 2), whole, rtol=1e-5)
        for start in (0, 2, 4):
            trainer.step({"x": x[start : start + 2]}, y[start : start + 2])
        assert_close(trainer.gradients, expected)

    check()


@pytest.mark.slow
def test_several_terms_over_batches_of_unequal_length():
    text = """g (float[n, t, 4] x) => (float[n, t, 3] tag, float[n, t, 2] place) {
        tag = MatMul(x, a)
        place = MatMul(x, b)
    }"""
    loss = [Loss(of="tag"), Loss("mse", of="place", weight=0.5)]
    trainer = suture.Trainer(parse(text, a=normal(4, 3), b=normal(4, 2)), loss, accumulate=4)
    x, labels = normal(1, 40, 4), {"tag": np.arange(40)[None] % 3, "place": normal(1, 40, 2)}
    expected = trainer.compute_gradients({"x": x}, labels)
    for part in (slice(3), slice(3, 10), slice(10, 21), slice(21, 40)):
        trainer.step({"x": x[:, part]}, {name: array[:, part] for name, array in labels.items()})
    assert_close(trainer.gradients, expected)
