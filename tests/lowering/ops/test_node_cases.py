"""ONNX's own node cases. Select a family with `-k`, as in `pytest tests/lowering/ops/test_node_cases.py -k resize`."""

import itertools
from collections import Counter

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from suture import backend
from tests.lowering.ops.support import node_cases

QUICK_CASES_OF_AN_OP = 2
# Each of these must fail, so a fix has to remove its line.
KNOWN_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts what ceil_mode adds as padding; Suture, like onnxruntime and PyTorch, does not"
    ),
    "test_attention_4d_causal_fp16_expanded": "expects a float16 Softmax that rounds at each step, not once",
    **dict.fromkeys(
        [f"test_bernoulli{form}{body}" for form in ("", "_double", "_seed") for body in ("", "_expanded")]
        + [f"test_training_dropout{form}" for form in ("", "_default", "_default_mask", "_mask")],
        "expects the numbers of NumPy's own generator",
    ),
    **{
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}": (
            "expects a precision that the Log of a ReduceSum in the expanded graph rounds away"
        )
        for bits, axis, version in itertools.product((16, 32, 64), (0, 1, -1), ("", "_ver18"))
    },
}
if jax.__version_info__ >= (0, 12):
    KNOWN_FAILURES |= dict.fromkeys(
        ["test_dft_inverse", "test_dft_inverse_opset19"], "expects NumPy's rounding error of 2e-7 where the result is 0"
    )


def marked_cases():
    seen = Counter()
    for case in node_cases():
        reason = KNOWN_FAILURES.get(case.name)
        marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
        op = None if "_expanded" in case.name else case.model.graph.node[-1].op_type
        seen[op] += 1
        marks += [] if op and seen[op] <= QUICK_CASES_OF_AN_OP else [pytest.mark.slow]
        yield pytest.param(case, id=case.name.removeprefix("test_"), marks=marks)


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_value(item) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def assert_matches(found, expected, rtol, atol):
    if expected is None or isinstance(expected, dict):
        assert found == expected
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_matches(*pair, rtol, atol)
    elif expected.dtype.kind in "OU":
        assert found.shape == expected.shape
        assert found.tolist() == expected.tolist()
    else:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(found, expected)
            return
        if expected.dtype.name == "bfloat16":
            rtol = max(rtol, 2**-6)  # as in ONNX's own runner
        np.testing.assert_allclose(found.astype(np.float64), expected.astype(np.float64), rtol, atol)


@pytest.mark.parametrize("case", list(marked_cases()))
def test_node(case):
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        found = prepared.run([as_value(value) for value in inputs])
        assert_matches(list(found), [as_value(value) for value in expected], case.rtol, case.atol)
