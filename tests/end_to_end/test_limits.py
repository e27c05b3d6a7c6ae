"""Small files that ask for a great deal, each tried in a process with little memory and time."""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import suture
from tests.support import parse

HUGE = 10**12
X = {"x": np.array([1, -1], np.float32)}


def appended(node, **initializers):
    text = f"g (float[2] x) => (float[?] y) {{ c = {node} f = Cast<to = 1>(c) y = Concat<axis = 0>(f, x) }}"
    return parse(text, **initializers)


def doubling_functions(depth):
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = l.f{depth}(x) }}", imports=', "l": 1')
    for level in range(1, depth + 1):
        op, domain = (f"f{level - 1}", "l") if level > 1 else ("Relu", "")
        nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("l", f"f{level}", ["a"], ["c"], nodes, model.opset_import))
    return model


def nested_branches(depth):
    body = "y0 = Relu(x)"
    for n in range(depth):
        branches = f"t () => (float[2] y{n}) {{ {body} }}", f"e () => (float[2] e{n}) {{ e{n} = Neg(x) }}"
        body = f"y{n + 1} = If<then_branch = {branches[0]}, else_branch = {branches[1]}>(c)"
    return parse(f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}")


def try_them_all():
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    split = "g (float[2] x) => (float[?, ?] y) { e = Expand(x, s) q = SplitToSequence(e) y = SequenceAt(q, z) }"
    refused = [
        (appended("Range(a, b, d)", a=0, b=HUGE, d=1), "too little memory"),
        (appended("Tile(k, s)", k=[1], s=[HUGE]), "too little memory"),
        (appended("Pad(k, s)", k=[1], s=[0, HUGE]), "too little memory"),
        (appended("ConstantOfShape(s)", s=[HUGE]), "too little memory"),
        (parse(split, s=[10**8, 2], z=0), "the limit is 100,000"),
        (doubling_functions(40), "the limit is 1,000,000"),
    ]
    for model, message in refused:
        with pytest.raises(suture.SutureError, match=message):
            suture.compile(model, device="cpu").run(None, X)
    gradient = suture.passes.Pipeline("gradient{wrt=x}").run(nested_branches(28))
    assert max(len(node.name) for node in gradient.graph.all_nodes()) < 1000


def test_each_ends_in_a_result_or_a_clear_error():
    command = [sys.executable, "-c", f"from {__name__} import try_them_all; try_them_all()"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_a_constant_past_the_limit_can_still_decide_a_shape(monkeypatch):
    monkeypatch.setattr("suture.lowering.tracing.context.MAX_KNOWN_SIZE", 10)
    text = "g (float[2] x) => (float[?] y) { r = Range(a, b, d) n = ReduceMax(r) y = Tile(x, n) }"
    (found,) = suture.compile(parse(text, a=0, b=50, d=1)).run(None, X)
    np.testing.assert_array_equal(found, np.tile(X["x"], 49))
