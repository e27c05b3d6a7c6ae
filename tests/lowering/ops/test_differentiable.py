"""`jax.grad` goes through the rules that are more than a line of JAX, and agrees with finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import suture
from tests.lowering.ops.support import Fixed, one_node, row
from tests.support import normal


def wide(*shape, seed=0):
    return normal(*shape, seed=seed, dtype=np.float64)


IMAGE = wide(1, 2, 5, 6)
CASES = [
    row("Attention", wide(1, 2, 3, 4), wide(1, 1, 3, 4), wide(1, 1, 3, 2), Fixed(np.tri(3, k=-1), bool), opset=23),
    row("AveragePool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], strides=[2, 2], ceil_mode=1),
    row("Celu", np.array([1000, -1.0]), opset=28),
    row("Col2Im", wide(1, 4, 9), [2, 2], [2, 2], pads=[1] * 4),
    row("ConvTranspose", IMAGE, wide(2, 2, 3, 2), group=2, strides=[2, 3], output_padding=[1, 0]),
    row("DeformConv", IMAGE, wide(2, 2, 2, 2), wide(1, 8, 4, 5)),
    row("DFT", wide(1, 6, 1)),
    row("GridSample", IMAGE, wide(1, 2, 2, 2), mode="cubic", padding_mode="reflection"),
    row("LpNormalization", wide(2, 3)),
    row("LRN", IMAGE, size=2, alpha=0.5),
    row("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1]),
    row("MaxPool", wide(1, 1, 60), kernel_shape=[50], outputs=2),
    row("ReduceL2", np.array([[0.0, 0.0], [3.0, 4.0]]), [1]),
    row("Resize", IMAGE, None, None, [1, 2, 2, 9], mode="cubic", antialias=1),
    row("RoiAlign", IMAGE, Fixed([[0, 1, 4, 3]], np.float64), [0], output_width=2, sampling_ratio=2),
    row("ScatterElements", wide(3), [0, 0, 1, 1, 2, 2], np.array([0, 2, 0, 0, 3, 4.0]), reduction="mul"),
    row("SoftmaxCrossEntropyLoss", wide(3, 4), [1, -100, 3], wide(4) ** 2, ignore_index=-100),
    row("STFT", wide(1, 9, 1), Fixed(2, np.int64), wide(4)),
    row("TopK", wide(4, 3), [2], outputs=2, axis=0, largest=0),
]


@pytest.mark.parametrize("op, operands, options", CASES)
def test_gradient_matches_finite_differences(op, operands, options):
    model, feed = one_node(op, *operands, **options)
    apply, params = suture.to_jax(model)
    direction = {name: wide(*value.shape, seed=1) for name, value in feed.items()}
    with jax.enable_x64(True):
        loss = jax.jit(jax.value_and_grad(lambda inputs: jnp.sin(apply(params, inputs)["y0"] + 1).sum()))
        slope = sum(np.vdot(gradient, direction[name]) for name, gradient in loss(feed)[1].items())
        above, below = (loss({name: feed[name] + h * direction[name] for name in feed})[0] for h in (1e-6, -1e-6))
        np.testing.assert_allclose(slope, (above - below) / 2e-6, 1e-5, 1e-7, equal_nan=False)


@pytest.mark.parametrize("op, operands, options", [*CASES, row("Hardmax", IMAGE, axis=1)])
def test_gradient_lowers_inside_a_32_bit_jit(op, operands, options):
    def narrowed(value):
        is_wide = isinstance(value, np.ndarray) or (isinstance(value, Fixed) and value.value.dtype == np.float64)
        return np.float32(getattr(value, "value", value)) if is_wide else value

    model, feed = one_node(op, *map(narrowed, operands), **options)
    apply, params = suture.to_jax(model)
    lowered = jax.jit(jax.grad(lambda inputs: apply(params, inputs)["y0"].sum())).lower(feed)
    assert {name: info.shape for name, info in lowered.out_info.items()} == {k: v.shape for k, v in feed.items()}
