"""Real models whose output length is predicted from the input."""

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
