"""Inputs that other tools are reported to get wrong. Those about old opsets are in test_opsets.py."""

import jax
import numpy as np
import pytest

from tests.lowering.ops.support import Fixed, run
from tests.support import normal

IMAGE = np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)
SAME = {"auto_pad": "SAME_UPPER", "kernel_shape": [3, 3], "strides": [2, 2]}


def windows_padded_at_the_end():
    return np.lib.stride_tricks.sliding_window_view(np.pad(IMAGE[0, 0], (0, 1)), (3, 3))[::2, ::2]


def test_conv_puts_the_odd_pad_at_the_end():
    found = run("Conv", IMAGE, np.ones((1, 1, 3, 3), np.float32), **SAME)
    np.testing.assert_array_equal(found[0, 0], windows_padded_at_the_end().sum((2, 3)), strict=True)


def test_max_pool_puts_the_odd_pad_at_the_end():
    found = run("MaxPool", IMAGE, **SAME)
    np.testing.assert_array_equal(found[0, 0], windows_padded_at_the_end().max((2, 3)), strict=True)


@pytest.mark.parametrize("given", [np.float32, Fixed])
@pytest.mark.parametrize(
    "low, high, expected", [(None, 1, [-2, 0, 1]), (-1, None, [-1, 0, 2]), (None, None, [-2, 0, 2]), (1, 0, [0, 0, 0])]
)
def test_clip_with_empty_or_fed_bounds(given, low, high, expected):
    bounds = [None if bound is None else given(bound) for bound in (low, high)]
    assert run("Clip", np.float32([-2, 0, 2]), *bounds).tolist() == expected


def test_wide_types_are_exact_and_leave_jax_alone():
    a, b = normal(3, 4, dtype=np.float64), normal(4, 2, dtype=np.float64)
    np.testing.assert_allclose(run("MatMul", a, b), a @ b, 1e-14, strict=True)
    np.testing.assert_array_equal(run("Add", np.array([1]), [2**32]), np.array([2**32 + 1]), strict=True)
    np.testing.assert_array_equal(run("Slice", np.arange(4), [1], [2**63 - 1]), np.arange(1, 4), strict=True)
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_default_matmul_precision is None
