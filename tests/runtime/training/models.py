"""Small models, batches and a plain JAX reference for the training tests."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.support import normal, parse


def weights(hidden=8, classes=3, seed=0):
    shapes = {"w1": (4, hidden), "b1": (hidden,), "w2": (classes, hidden), "b2": (classes,)}
    return {name: normal(*shape, seed=seed) / 2 for name, shape in shapes.items()}


def classifier(between="Identity(h)", batch="batch", opset=21, hidden=8, seed=0, **more):
    """Two layers, with the op `between` after the Relu."""
    return parse(
        f"""classifier (float[{batch}, 4] x) => (float[{batch}, 3] logits) {{
            m = MatMul(x, w1)
            a = Add(m, b1)
            h = Relu(a)
            d = {between}
            logits = Gemm<transB = 1>(d, w2, b2)
        }}""",
        opset,
        **weights(hidden, seed=seed) | more,
    )


def with_dropout_and_statistics():
    return parse(
        """noisy (float[batch, 4] x) => (float[batch, 3] logits) {
            m = MatMul(x, w1)
            n = BatchNormalization(m, scale, b1, mean, variance)
            h = Relu(n)
            d = Dropout(h, ratio)
            logits = Gemm<transB = 1>(d, w2, b2)
        }""",
        **weights(),
        scale=np.ones(8, np.float32),
        mean=np.zeros(8, np.float32),
        variance=np.ones(8, np.float32),
        ratio=np.float32(0.25),
    )


def batch(seed=0, size=8):
    x = normal(size, 4, seed=seed + 1)
    return {"x": x}, x[:, :3].argmax(1)


def logits(p, x):
    return jax.nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"].T + p["b2"]


def cross_entropy(p, inputs, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(p, inputs["x"]), labels).mean()


def train_in_jax(loss, parameters, optimizer, batches):
    """The losses and final weights of a plain JAX loop."""
    parameters = jax.tree.map(jnp.asarray, parameters)
    state, losses = optimizer.init(parameters), []

    @jax.jit
    def step(parameters, state, inputs, labels):
        value, gradients = jax.value_and_grad(loss)(parameters, inputs, labels)
        changes, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, changes), state, value

    for inputs, labels in batches:
        parameters, state, value = step(parameters, state, inputs, labels)
        losses.append(float(value))
    return losses, parameters


def assert_close(found, expected, tolerance=1e-5):
    assert sorted(found) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
