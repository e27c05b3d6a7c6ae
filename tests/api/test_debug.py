import dataclasses

import numpy as np

import suture
from suture.lowering.registry import RULES
from tests.support import normal, parse

MODEL = parse(
    """g (float[n, 4] x) => (float[n, 4] y) {
        [harmless] root = Sqrt(x)
        bad = IsNaN(root)
        safe = Where(bad, x, root)
        [squash] t = Tanh(safe)
        [logarithm] l = Log(shift)
        y = Add(t, l)
    }""",
    shift=np.float32([1, 2, 3, 4]),
)
FEED = {"x": normal(3, 4)}


def test_intermediate_tensors():
    found = suture.debug.tensors(MODEL, FEED, ["b*"])
    assert list(found) == ["y", "bad"]
    np.testing.assert_array_equal(found["bad"], FEED["x"] < 0)


def test_the_first_node_that_differs(monkeypatch):
    assert suture.debug.first_difference(MODEL, FEED) is None
    monkeypatch.setitem(RULES, "Tanh", dataclasses.replace(RULES["Tanh"], function=lambda xp, x: xp.sin(x)))
    finding = suture.debug.first_difference(MODEL, {"x": normal(5, 4)})
    assert (finding.node, finding.op, finding.tensor) == ("squash", "Tanh", "t")


def test_the_first_nan_that_reaches_an_output():
    assert suture.debug.first_nan(MODEL, FEED) is None
    finding = suture.debug.first_nan(MODEL, FEED, initializers={"shift": np.float32([1, -2, 3, 4])})
    assert str(finding) == "'l', written by Log node 'logarithm', has 1 NaN of 4"
    assert suture.debug.first_nan(MODEL, {"x": np.full((1, 4), np.nan, np.float32)}).tensor == "x"


def test_node_names_reach_the_profiler(tmp_path):
    suture.compile(MODEL, dump_dir=tmp_path)(FEED)
    assert "/squash/tanh" in (tmp_path / "executable-00.optimized.hlo").read_text()
