import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import suture
from suture import backend
from tests.support import normal, parse

MODEL = parse("g (float[2] a, float[2] b) => (float[2] difference) { difference = Sub(a, b) }")
A, B = normal(2), normal(2, seed=1)


@pytest.mark.parametrize("inputs", [[A, B], {"b": B, "a": A}])
def test_inputs_and_outputs_go_by_position_or_by_name(inputs):
    outputs = backend.run_model(MODEL, inputs)
    np.testing.assert_array_equal(outputs[0], A - B, strict=True)
    assert outputs["difference"] is outputs[0]


def test_a_missing_input_is_named():
    with pytest.raises(suture.SutureError, match=r"expected 2 inputs \(a, b\), found 1"):
        backend.prepare(MODEL).run([A])


def test_run_node_takes_an_opset_and_omitted_inputs():
    x = np.float32([-2, 2])
    assert backend.run_node(helper.make_node("Clip", ["x", "", "max"], ["y"]), [x, np.float32(1)]).y.tolist() == [-2, 1]
    assert backend.run_node(helper.make_node("Clip", ["x"], ["y"], min=0.0), [x], opset_version=6).y.tolist() == [0, 2]


def test_devices():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:99")


def test_onnx_runner_accepts_the_backend():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    cases("test_add_cpu").run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])
