import numpy as np

import suture
from tests.support import run_onnxruntime


def assert_same(found, expected):
    if isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert found is None
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        np.testing.assert_allclose(list(found.values()), list(expected.values()), 1e-5)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def compare(model, *feeds):
    """Runs one session on every feed, beside onnxruntime, and returns it."""
    session = suture.compile(model)
    for feed in feeds:
        feed = {name: np.asarray(value) if np.isscalar(value) else value for name, value in feed.items()}
        assert_same(session.run(None, feed), list(run_onnxruntime(model, feed).values()))
    return session
