"""Real models whose output length is predicted from the input."""

import numpy as np
import onnx
import pytest

import suture
from benchmarks import speech
from tests.support import relative_error, run_onnxruntime

pytestmark = pytest.mark.slow


def test_piper_without_noise_matches_onnxruntime():
    session = suture.compile(speech.piper_path())
    for length in (16, 37):
        feed, compiles = speech.piper_feed(length), session.compile_count
        (found,), (expected,) = session.run(None, feed), run_onnxruntime(speech.piper_path(), feed).values()
        assert found.shape == expected.shape
        assert relative_error(found, expected) < 1e-3
        assert session.compile_count - compiles <= 8  # each of three spline flows cuts twice, the duration once


@pytest.mark.parametrize("length", [8, 13])
def test_kokoro_is_finite_and_as_long_as_in_onnxruntime(length):
    """It takes the phase of bins that hold only rounding noise, so onnxruntime's own settings change its samples."""
    feed, session = speech.kokoro_feed(length), suture.compile(speech.kokoro_path())
    (found,), (expected,) = session.run(None, feed), run_onnxruntime(speech.kokoro_path(), feed).values()
    assert found.shape == expected.shape
    assert np.isfinite(found).all()
    assert session.compile_count <= 3


@pytest.mark.parametrize("length", [8, 13])
def test_kokoro_matches_onnxruntime_on_both_sides_of_its_phase(length):
    model = onnx.load(speech.kokoro_path())
    (stft,) = (node for node in model.graph.node if node.op_type == "STFT")
    (upsampling,) = (node for node in model.graph.node if node.name.endswith("f0_upsamp/Resize"))
    spectrum, pitch = stft.output[0], upsampling.input[0]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, (spectrum, pitch)))
    feed = speech.kokoro_feed(length)
    expected = run_onnxruntime(model, feed)
    next(node for node in model.graph.node if spectrum in node.input).input[0] = "spectrum"
    model.graph.input.append(onnx.helper.make_tensor_value_info("spectrum", onnx.TensorProto.FLOAT, [None] * 4))
    found = suture.compile(model)({**feed, "spectrum": expected[spectrum]})
    errors = {name: relative_error(found[name], value) for name, value in expected.items()}
    assert errors["waveform"] < 1e-3
    assert errors[pitch] < 1e-4
    assert errors[spectrum] < 1e-2  # sines of a phase that is summed to 1e5 radians in float32
