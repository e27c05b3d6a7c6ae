"""A padded graph against onnxruntime on the original, with NaN and wild indices in the padding."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from suture.lowering import Program, Target
from suture.lowering.specialize.padding import Bound, Unhandled, pad
from suture.lowering.specialize.padding.arrays import real_part
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

CONSTANTS = {f"i{k}".replace("-", "_"): k for k in range(-2, 5)} | {
    f"v{k}".replace("-", "_"): [k] for k in range(-3, 5)
}
CONSTANTS |= {"end": [2**62], "begin": [-(2**62)], "w": normal(4, 4), "row": normal(4), "table": normal(40, 4)}
CONSTANTS |= {"half": np.float32(0.5), "rows": [-1, 4], "pairs": [0, 0, 2, 2], "kernel": normal(4, 2, 1)}
PRELUDE = "s = Shape(x)  n = Gather(s, i1)  nv = Unsqueeze(n, v0)  at = Range(i0, n, i1)"

# Each maps `x`, float[batch, length, 4], to `y` of the same kind, so that they chain. `ids` is int64[batch, length].
STEPS = {
    "dense": "t = MatMul(x, w)  y = Add(t, row)",
    "attention": "t = Transpose<perm=[0,2,1]>(x)  u = MatMul(x, t)  p = Softmax(u)  y = MatMul(p, x)",
    "log softmax": "y = LogSoftmax<axis=1>(x)",
    "layer norm": "y = LayerNormalization(x, row)",
    "centre": "t = ReduceMean(x, v1)  y = Sub(x, t)",
    "extremes": "t = ReduceMax(x, v1)  u = ReduceMin(x)  v = Sub(x, t)  y = Add(v, u)",
    "norms": "t = ReduceL2(x, v1)  u = ReduceLogSumExp(x, v1)  v = Add(x, t)  y = Sub(v, u)",
    "top k": "t, u = TopK(x, v2)  y = Concat<axis=2>(t, t)",
    "running sum": "y = CumSum<reverse=1, exclusive=1>(x, i1)",
    "flat dense": "t = Reshape(x, rows)  u = Gemm(t, w, row)  y = Reshape(u, s)",
    "flat gram": "t = Flatten<axis=2>(x)  u = Gemm<transA=1>(t, t)  v = Softsign(u)  y = MatMul(x, v)",
    "flat reversal": "t = Reshape(x, rows)  u = Slice(t, v_1, begin, v0, v_1)  y = Reshape(u, s)",
    "regroup": "t = Concat<axis=0>(v0, v4, nv)  u = Reshape(x, t)  y = Transpose<perm=[0,2,1]>(u)",
    "heads": "t = Reshape(x, pairs)  u = Transpose<perm=[0,1,3,2]>(t)  y = Reshape(u, s)",
    "append": "t = Slice(x, v_1, end, v1)  y = Concat<axis=1>(x, t)",
    "prepend": "t = ReduceSum(x, v1)  y = Concat<axis=1>(t, x)",
    "double": "t = Neg(x)  y = Concat<axis=1>(x, t)",
    "rotate": "t = Slice(x, v1, end, v1)  u = Slice(x, v0, v1, v1)  y = Concat<axis=1>(t, u)",
    "stride": "t = Concat<axis=1>(x, x, x)  y = Slice(t, v1, v_1, v1, v2)",
    "tile": "t = Concat<axis=0>(v1, v2, v1)  y = Tile(x, t)",
    "pad": "t = Concat<axis=0>(v2, v_1)  y = Pad(x, t, half, v1)",
    "positions": "t = Gather(table, at)  y = Add(x, t)",
    "table's tail": "t = Neg(nv)  u = Slice(table, t, end)  y = Add(x, u)",
    "last": "t = Gather<axis=1>(x, v_1)  y = Mul(x, t)",
    "length as data": "t = Cast<to=1>(n)  u = Sqrt(t)  y = Div(x, u)",
    "ones": "t = ConstantOfShape<value=float[1] {1}>(s)  u = Expand(row, s)  v = Add(t, u)  y = Mul(x, v)",
    "triangle": "t = Transpose<perm=[0,2,1]>(x)  u = MatMul(x, t)  v = Trilu<upper=0>(u, i1)  y = MatMul(v, x)",
    "einsum": 't = Einsum<equation="bsd,bse->bde">(x, x)  u = Softsign(t)  y = MatMul(x, u)',
    "split": "t, u = Split<axis=2, num_outputs=2>(x)  y = Concat<axis=2>(u, t)",
    "body": "y = MeanVarianceNormalization<axes=[0,1,2]>(x)",
    "branch": """c = Greater(n, i0)  y = If(c) <then_branch = a () => (float[?,?,4] p) { p = Softmax<axis=1>(x) },
        else_branch = b () => (float[?,?,4] q) { q = Neg(x) }>""",
}
ENDINGS = {
    "embedding": "y = Gather(table, ids)",
    "flat output": "y = Reshape(x, rows)",
    "shape output": "t = Size(x)  y = Mul(s, t)",
    "arg max": "t = Flatten(x)  u = Reshape(x, rows)  y = ArgMax<axis=0>(u)",
    "gather rows": "t = Flatten<axis=2>(x)  u = Neg(ids)  y = Gather(t, u)",
    "gather elements": "t = Unsqueeze(ids, v2)  u = Expand(t, s)  y = GatherElements<axis=1>(x, u)",
    "gather nd": "t = Unsqueeze(ids, v2)  y = GatherND<batch_dims=1>(x, t)",
    "scatter": 't = Unsqueeze(ids, v2)  u = Expand(t, s)  y = ScatterElements<axis=1, reduction="add">(x, u, x)',
    "scatter nd": 't = Unsqueeze(ids, v2)  y = ScatterND<reduction="add">(table, t, x)',
    "loss": "t = Transpose<perm=[0,2,1]>(x)  y = SoftmaxCrossEntropyLoss(t, ids)",
    "flat loss": "t = Reshape(x, rows)  u = Reshape(ids, v_1)  y = SoftmaxCrossEntropyLoss<ignore_index=1>(t, u, row)",
    "quantize": "t, u, v = DynamicQuantizeLinear(x)  y = DequantizeLinear(t, u, v)",
    "convolution": "t = Concat<axis=0>(v_1, v2, v2)  u = Reshape(x, t)  y = Conv(u, kernel)",
}


def chain(*steps):
    """The steps in turn, each with its own names."""
    body = ""
    for k, step in enumerate(steps):
        own = {"x": f"x{k}" if k else "x", "y": f"x{k + 1}"} | {
            name: f"{name}__{k}" for name in [*"cnpqstuv", "nv", "at"]
        }
        body += re.sub(
            r'(?<!["\w,>])\w+(?![\w"])', lambda word, own=own: own.get(word[0], word[0]), f"{PRELUDE} {step} "
        )
    model = parse(
        f"g (float[B,S,4] x, int64[B,S] ids) => (float[] y) {{ {body} y = Identity(x{len(steps)}) }}", **CONSTANTS
    )
    model.graph.output[0].ClearField("type")
    return model


def feed_for(batch, length):
    return {"x": normal(batch, length, 4), "ids": (normal(batch, length) > 0).astype(np.int64)}


def padded(model, batch, length, capacities=(4, 8)):
    bounds = [Bound((("x", axis), ("ids", axis)), capacity) for axis, capacity in enumerate(capacities)]
    return pad(Program(suture.load(model)), Target(), feed_for(batch, length), bounds, {})


def assert_holds(model, padding, sizes):
    session = suture.compile(padding.model)
    for size in sizes:
        feed = feed_for(*size)
        junk = {"x": np.full((4, 8, 4), np.nan, np.float32), "ids": np.full((4, 8), 10**9)}
        for name, value in feed.items():
            junk[name][: size[0], : size[1]] = value
        found = np.asarray(session({**junk, padding.lengths_name: np.array(size)})["y"])
        found = real_part(padding.outputs["y"], size).crop(found) if padding.outputs else found
        expected = run_onnxruntime(model, feed)
        assert_same_outputs({"y": found}, expected, rtol=1e-3, atol=1e-4 * max(np.abs(expected["y"]).max(), 1))


@pytest.mark.parametrize("name", [*STEPS, *ENDINGS])
def test_one_graph_serves_every_size_in_its_bucket(name):
    model, sizes = chain((STEPS | ENDINGS)[name]), [(3, 5), (2, 3), (4, 8), (4, 4), (2, 7)]
    padding = padded(model, 3, 5)
    assert all(map(padding.holds_for, sizes))
    assert_holds(model, padding, sizes)


@settings(max_examples=20)
@given(st.lists(st.sampled_from([*STEPS]), min_size=2, max_size=4), st.integers(2, 4), st.integers(2, 8))
@pytest.mark.slow
def test_random_graphs_are_right_wherever_their_guards_hold(names, batch, length):
    model = chain(*(STEPS[name] for name in names))
    try:
        padding = padded(model, batch, length)
    except Unhandled:
        return
    assert padding.holds_for((batch, length))
    sizes = [(b, n) for b in (2, 3, 4) for n in (2, 3, 4, 5, 8) if padding.holds_for((b, n))]
    assert_holds(model, padding, [(batch, length), *sizes[::3]])


def test_a_decision_on_a_size_becomes_a_guard():
    model = chain("t = Slice(x, v0, v4, v1)  y = ReduceSum(t, v1)")
    assert [length for length in range(2, 9) if padded(model, 2, 6).holds_for((2, length))] == [4, 5, 6, 7, 8]
    assert_holds(model, padded(model, 2, 6), [(3, 5), (2, 8)])
    assert_holds(model, padded(model, 2, 3), [(3, 2), (2, 4)])


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        ("t, y = TopK<axis=1>(x, v2)", "along a padded axis"),
        ("y = NonZero(x)", "no rule"),
        ('t = Concat<axis=0>(v1, v1)  y = Pad<mode="reflect">(x, t, , v1)', "edges"),
        ("t = Slice(table, v0, v3)  u = Concat<axis=0>(t, t)  y = Add(x, u)", "one length only"),
        ("y = GlobalMaxPool(x)", "along a padded axis"),
    ],
)
def test_what_is_not_proved_is_refused(step, reason):
    with pytest.raises(Unhandled, match=reason):
        padded(chain(step), 2, 6)
