import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.passes import Gradient, Loss, Pipeline
from tests.support import normal, parse, run_onnxruntime

xent = optax.softmax_cross_entropy_with_integer_labels
CONSTANTS = {
    "rows": np.array([-1, 3]),
    "cells": np.array([-1, 3, 1]),
    "last": np.array([-1]),
    "one": np.float32(1),
    "zero": np.float32(0),
    "step": np.float32(1 / 255),
    "yes": np.array(True),
}
X, CLASSES = normal(6, 4), np.arange(6) % 3


def ending_in(ending, opset=21, columns=3, scale=1):
    lines = "\n".join(ending.split("; "))
    used = {name: value for name, value in CONSTANTS.items() if name in ending}
    text = f"g (float[n, 4] x) => (float[n, c] y) {{ h = MatMul(x, w)\n{lines} }}"
    return parse(text, opset, w=normal(4, columns) * np.float32(scale), **used)


def assert_loss(model, loss, labels, reference):
    """The loss and its gradient, in onnxruntime, against `reference` of the logits in float64."""
    found = run_onnxruntime(Pipeline([loss, Gradient("loss", "w")]).run(model), {"x": X, "labels": labels})
    with jax.enable_x64(True):
        w = suture.load(model).initializers["w"].values.astype(np.float64)
        value, gradient = jax.jit(jax.value_and_grad(lambda w: reference(X @ w).mean()))(w)
    np.testing.assert_allclose(found["loss"], value, rtol=1e-4)
    np.testing.assert_allclose(found["w_grad"], gradient, atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "opset"),
    [
        ("y = Softmax(h)", 21),
        ("y = LogSoftmax(h)", 21),
        ("y = Sigmoid(h)", 21),
        ("p = Softmax<axis = 1>(h); y = Identity(p)", 11),
        ("c = Reshape(h, cells); p = Softmax(c); y = Reshape(p, rows)", 9),
        ("c = Reshape(h, cells); p = Softmax<axis = 1>(c); y = Squeeze(p, last)", 21),
        ("t = Transpose(h); p = Softmax<axis = 0>(t); y = Transpose(p)", 21),
        ("p = Softmax(h); d = Cast<to = 11>(p); y = Cast<to = 1>(d)", 21),
        ("p = Softmax(h); m = Mul(p, one); y = Add(m, zero)", 21),
        ("p = Softmax(h); y = Log(p)", 21),
        ("p = LogSoftmax(h); y = Exp(p)", 21),
        ("p = Softmax(h); q = QuantizeLinear(p, step); y = DequantizeLinear(q, step)", 21),
        ("m = ReduceMax(h, last); d = Sub(h, m); e = Exp(d); s = ReduceSum(e, last); y = Div(e, s)", 21),
    ],
)
def test_cross_entropy_reads_the_logits_even_where_probabilities_round_to_zero(ending, opset):
    assert_loss(ending_in(ending, opset, scale=60), Loss(), CLASSES, lambda h: xent(h, CLASSES))


@pytest.mark.parametrize(
    "ending",
    [
        "p = Softmax(h); y = Clip(p, zero, one)",
        "p = Softmax(h); q = Softmax(h); y = Mean(p, q)",
        "y = If(yes) <then_branch = a () => (float[n, 3] p) { p = Softmax(h) }, "
        "else_branch = b () => (float[n, 3] q) { q = Sigmoid(h) }>",
    ],
)
def test_probabilities_with_no_logits_behind_them_go_through_a_logarithm(ending):
    assert_loss(ending_in(ending), Loss(), CLASSES, lambda h: xent(h, CLASSES))


def test_two_classes_from_one_sigmoid():
    model = ending_in("p = Sigmoid(h); q = Sub(one, p); y = Concat<axis = 1>(q, p)", columns=1, scale=60)
    labels = CLASSES % 2
    assert_loss(model, Loss(), labels, lambda h: optax.sigmoid_binary_cross_entropy(h[:, 0], labels))


@settings(max_examples=4)
@given(st.sampled_from([0.1, 1, 10, 100]), st.integers(2, 5))
def test_binary_cross_entropy_is_that_of_the_probabilities(scale, columns):
    labels = (normal(6, columns, seed=1) > 0).astype(np.float32)

    def of_softmax(h):
        rest = jax.nn.logsumexp(jnp.where(np.eye(columns, dtype=bool), -np.inf, h[:, None]), -1)
        return jax.nn.logsumexp(h, -1, keepdims=True) - labels * h - (1 - labels) * rest

    for ending, reference in (
        ("p = Sigmoid(h); y = Identity(p)", lambda h: optax.sigmoid_binary_cross_entropy(h, labels)),
        ("y = Softmax(h)", of_softmax),
    ):
        assert_loss(ending_in(ending, 21, columns, scale), Loss("binary_cross_entropy"), labels, reference)


def test_other_losses_and_other_endings_read_the_output():
    model, wanted = ending_in("y = Softmax(h)"), np.eye(3, dtype=np.float32)[CLASSES]
    assert_loss(model, Loss("mse"), wanted, lambda h: optax.squared_error(jax.nn.softmax(h), wanted))
    assert_loss(model, Loss(as_logits=True), CLASSES, lambda h: xent(jax.nn.softmax(h), CLASSES))
    gated = ending_in("p = Sigmoid(h); y = Mul(p, h)")
    assert_loss(gated, Loss(), CLASSES, lambda h: xent(jax.nn.silu(h), CLASSES))


def test_a_scikit_learn_classifier_trains_with_no_options():
    model = parse(
        """mlp (float[n, 4] x) => (int64[n] label, seq(map(int64, float)) probability) {
            h = MatMul(x, w)
            p = Softmax(h)
            label = ArgMax<axis = 1, keepdims = 0>(p)
            probability = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p)
        }""",
        imports=', "ai.onnx.ml": 1',
        w=normal(4, 3),
    )
    np.testing.assert_allclose(
        suture.Trainer(model).step({"x": X}, CLASSES), xent(X @ normal(4, 3), CLASSES).mean(), 1e-5
    )


def test_cross_entropy_over_one_class_is_refused():
    with pytest.raises(suture.SutureError, match=r"'y' has one.*use binary_cross_entropy"):
        suture.Trainer(ending_in("y = Sigmoid(h)", columns=1))
