"""The limits of the manual, at their values and past them, in a process with little memory and time."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import helper

import suture
from tests.lowering.ops.support import one_node
from tests.support import op_types, parse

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


def long_functions(calls):
    """Each call counts as 1,000 nodes, and adds 1."""
    steps = ["t1 = Add(t0, one)", *(f"t{k + 1} = Neg(t{k})" for k in range(1, 999))]
    function = f'<domain: "l", opset_import: ["": 21]> F (t0, one) => (t999) {{ {" ".join(steps)} }}'
    nodes = " ".join(f"h{k + 1} = l.F(h{k}, one)" for k in range(calls))
    return parse(
        f"g (float[2] h0) => (float[2] h{calls}) {{ {nodes} }} {function}", imports=', "l": 1', one=np.float32(1)
    )


def split(count, reader, output="float[?]"):
    text = f"g (float[{count}] x, int64 i) => ({output} y) {{ h = Neg(x) q = SplitToSequence(h) y = {reader} }}"
    return parse(text), {"x": np.arange(count, dtype=np.float32), "i": np.array(count - 2)}


def run(model, feed):
    return suture.compile(model, device="cpu").run(None, feed)[0]


def gradient_through_a_sequence(count):
    model, feed = split(count, "ConcatFromSequence<axis=0>(q)")
    session = suture.compile(suture.passes.Pipeline("gradient{wrt=x}").run(model), device="cpu")
    np.testing.assert_array_equal(session(feed | {"y_grad": feed["x"]})["x_grad"], -feed["x"])


def past_the_limits():
    expanded = "g (float[2] x) => (float[?, ?] y) { e = Expand(x, s) q = SplitToSequence(e) y = SequenceAt(q, z) }"
    refused = [
        (appended("Range(a, b, d)", a=0, b=HUGE, d=1), "too little memory"),
        (appended("Tile(k, s)", k=[1], s=[HUGE]), "too little memory"),
        (appended("Pad(k, s)", k=[1], s=[0, HUGE]), "too little memory"),
        (appended("ConstantOfShape(s)", s=[HUGE]), "too little memory"),
        (appended("Pad(x, s)", s=[0, 2**62]), "Pad.*no device can hold"),
        (appended("Pad(x, s)", s=[2**62, -(2**62)]), "Pad.*no device can hold"),
        (appended("ConstantOfShape(s)", s=[2**50]), "ConstantOfShape.*no device can hold"),
        (appended('Resize(x, "", "", s)', s=[2**28 + 1]), "Resize.*the limit is 268,435,456"),
        (parse(expanded, s=[100_001, 2], z=0), "the limit is 100,000"),
        (doubling_functions(40), "the limit is 100,000"),
        (long_functions(101), "101,000 nodes; the limit is 100,000"),
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", onnx.defs.onnx_opset_version() + 1), "ends at"),
    ]
    for model, message in refused:
        with pytest.raises(suture.SutureError, match=message):
            run(model, X)
    with pytest.raises(suture.SutureError, match=r"MaxPool.*nothing but padding"):
        run(*one_node("MaxPool", X["x"][None, None], kernel_shape=[2**16 + 1], auto_pad="SAME_UPPER"))
    model, feed = split(1025, "SequenceAt(q, i)")
    apply, params = suture.to_jax(model)
    with pytest.raises(suture.SutureError, match="the limit is 1,024"):
        jax.jit(apply)(params, feed)
    with pytest.raises(suture.SutureError, match="1,025 tensors; the limit is 1,024"):
        gradient_through_a_sequence(1025)
    graph = (deep := onnx.ModelProto()).graph
    for _ in range(400):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
    for source in (deep, deep.SerializeToString()):
        with pytest.raises(suture.SutureError, match="nested too deeply"):
            suture.load(source)


def nesting_constants_and_the_opset():
    feed = X | {"c": np.array(True)}
    assert run(nested_branches(30).SerializeToString(), feed).tolist() == [1, 0]
    gradient = suture.passes.Pipeline("gradient{wrt=x}").run(nested_branches(28))
    assert max(len(node.name) for node in gradient.graph.all_nodes()) < 1000
    for size, is_folded in ((1024, True), (1025, False)):
        model = appended("ConstantOfShape<value = int64[1] {7}>(s)", s=[size])
        assert ("ConstantOfShape" not in op_types(suture.passes.Pipeline("simplify").run(model))) == is_folded
    text = "g (float[2] x) => (float[?] y) { r = Range(a, b, d) top = ReduceMax(r) n = Sub(top, k) y = Tile(x, n) }"
    session = suture.compile(parse(text, onnx.defs.onnx_opset_version(), a=0, b=2**24, d=1, k=2**24 - 3), device="cpu")
    assert (session.run(None, X)[0].tolist(), session.compile_count) == ([1, -1, 1, -1], 1)
    widest = one_node("MaxPool", X["x"][None, None], kernel_shape=[2**16], auto_pad="SAME_UPPER")
    assert run(*widest).ravel().tolist() == [1, 1]
    assert run(*one_node("Pad", X["x"], [0, 10**6], mode="reflect"))[-2:].tolist() == [1, -1]


def sequences(count=2000):
    model, feed = split(count, "Identity(q)", "seq(float[1])")
    np.testing.assert_array_equal(np.concatenate(run(model, feed)), -feed["x"])
    np.testing.assert_array_equal(run(*split(count, "ConcatFromSequence<axis=0>(q)")), -feed["x"])
    assert run(*split(count, "SequenceAt(q, i)")).tolist() == [2 - count]


def the_longest_sequences():
    sequences(100_000)
    model, feed = split(1024, "SequenceAt(q, i)")
    apply, params = suture.to_jax(model)
    assert jax.jit(apply)(params, feed)["y"].tolist() == [-1022]
    gradient_through_a_sequence(1024)


def the_longest_resize():
    found = run(*one_node("Resize", X["x"], None, None, [2**28], mode="linear"))
    np.testing.assert_allclose(found[:: 2**25], [1, 1, 1, 0.5, 0, -0.5, -1, -1], atol=1e-6)


def the_longest_functions():
    assert run(long_functions(100), {"h0": X["x"]}).tolist() == [101, 99]


def slow(job, cpu_seconds):
    return pytest.param(job, cpu_seconds, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "jobs, cpu_seconds",
    [
        ("past_the_limits(); nesting_constants_and_the_opset(); sequences()", 60),
        slow("the_longest_sequences()", 120),
        slow("the_longest_resize()", 60),
        slow("the_longest_functions()", 400),
    ],
)
def test_under_a_cap_of_4_gib(jobs, cpu_seconds):
    caps = {"DATA": 4 << 30, "CPU": cpu_seconds}
    confine = "; ".join(f"resource.setrlimit(resource.RLIMIT_{name}, ({cap}, {cap}))" for name, cap in caps.items())
    command = [sys.executable, "-c", f"import resource; {confine}; from {__name__} import *; {jobs}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_constant_past_the_limit_can_still_decide_a_shape(monkeypatch):
    monkeypatch.setattr("suture.lowering.tracing.context.MAX_KNOWN_SIZE", 10)
    text = "g (float[2] x) => (float[?] y) { r = Range(a, b, d) n = ReduceMax(r) y = Tile(x, n) }"
    (found,) = suture.compile(parse(text, a=0, b=50, d=1)).run(None, X)
    np.testing.assert_array_equal(found, np.tile(X["x"], 49))
