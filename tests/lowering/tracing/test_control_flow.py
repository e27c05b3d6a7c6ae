import numpy as np
import pytest

import suture
from suture import passes
from tests.lowering.tracing.support import compare
from tests.support import normal, parse

ONE, YES = np.float32(1), np.True_


def test_if_with_equal_branches_is_one_executable():
    model = parse(
        """g (bool c, float[3] x) => (float[3] y) {
            y = If(c) <then_branch = t () => (float[3] a) { a = Mul(x, w) },
                       else_branch = e () => (float[3] b) { b = Neg(x) }>
        }""",
        w=normal(3, seed=1),
    )
    assert compare(model, *({"c": c, "x": normal(3)} for c in (True, False))).compile_count == 1


def test_if_on_a_shape_takes_the_branch_of_its_rank():
    model = parse(
        """g (float[n, 3] x) => (y) {
            rows = Shape<end = 1>(x)
            single = Equal(rows, one)
            y = If(single) <then_branch = t () => (a) { a = Squeeze(x, zero) },
                            else_branch = e () => (b) { b = Identity(x) }>
        }""",
        one=np.array([1]),
        zero=np.array([0]),
    )
    assert compare(model, {"x": normal(1, 3)}, {"x": normal(2, 3)}).compile_count == 2


def test_if_on_data_with_branches_of_different_shapes():
    model = parse(
        """g (bool c, float[4] x) => (float[n] y) {
            z = If(c) <then_branch = t () => (float[k] a) { up = Greater(x, one) a = Compress(x, up) },
                       else_branch = e () => (float[8] b) { b = Concat<axis = 0>(x, x) }>
            y = Exp(z)
        }""",
        one=ONE,
    )
    feeds = [{"c": c, "x": np.float32(x)} for x in ([0, 2, 3, 0], [4, 0, 0, 0]) for c in (True, False)]
    session = compare(model, *feeds)
    count = session.compile_count
    session.run(None, {"c": True, "x": np.float32([5, 6, 0, 0])})
    assert session.compile_count == count


def test_only_the_taken_branch_can_fail():
    session = suture.compile(
        parse(
            """g (bool c, int64[1] i, float[3] x) => (float[1] y, float[n] z) {
                y = If(c) <then_branch = t () => (float[1] a) { a = Gather(x, i) },
                           else_branch = e () => (float[1] b) { b = ReduceSum(x) }>
                s = Add(i, i)
                z = If(c) <then_branch = t2 () => (float[n] d) { d = Reshape(x, s) },
                           else_branch = e2 () => (float[n] f) { f = Identity(x) }>
            }"""
        )
    )
    x = np.float32([1, 2, 3])
    assert session.run(None, {"c": False, "i": [7], "x": x})[0] == 6
    with pytest.raises(suture.SutureError, match=r"Gather.*index 7 is out of range"):
        session.run(None, {"c": True, "i": [7], "x": x})
    with pytest.raises(suture.SutureError, match="Reshape"):
        session.run(None, {"c": True, "i": [1], "x": x})


def doubling(outputs, body_outputs, extra=""):
    return parse(
        f"""g (int64 most, float[2] x) => ({outputs}) {{
            {", ".join(part.split()[-1] for part in outputs.split("; "))} = Loop(most, yes, x)
            <body = b (int64 i, bool c, float[2] v) => (bool go, {body_outputs}) {{
                u = Mul(v, w)
                top = ReduceMax<keepdims = 0>(u)
                go = Less(top, limit)
                {extra}
            }}>
        }}""".replace("; ", ", "),
        yes=YES,
        w=np.float32([2, 1.5]),
        limit=np.float32(50),
    )


DOUBLING_FEEDS = [{"most": most, "x": np.float32([start, 1])} for most, start in [(2**62, 1), (99, 9), (2, 1), (0, 1)]]


def test_while_loop_is_one_executable():
    assert compare(doubling("float[2] y", "float[2] u"), *DOUBLING_FEEDS).compile_count == 1


def test_scan_output_with_an_unknown_trip_count():
    compare(doubling("float[2] y; float[n, 2] all", "float[2] u, float[2] s", "s = Neg(u)"), *DOUBLING_FEEDS)


def test_a_check_inside_a_loop_reports_its_first_failure():
    session = suture.compile(
        parse(
            """g (int64 most, float[3] x) => (float y) {
                y = Loop(most, "", one) <body = b (int64 i, bool c, float v) => (bool go, float u) {
                    item = Gather(x, i)
                    u = Add(v, item)
                    go = Identity(c)
                }>
            }""",
            one=ONE,
        )
    )
    assert session.run(None, {"most": 3, "x": np.float32([1, 2, 3])}) == [7]
    with pytest.raises(suture.SutureError, match="index 3 is out of range"):
        session.run(None, {"most": 2**62, "x": normal(3)})


def counted(body, carried="float[n] v", result="float[m] u", start="x", before="", after="y = Identity(z)"):
    return parse(
        f"""g (int64 most, float[k] x) => (float[r] y) {{
            {before}
            z = Loop(most, yes, {start}) <body = b (int64 i, bool c, {carried}) => (bool go, {result}) {{
                go = Identity(c)
                f = Cast<to = 1>(i)
                {body}
            }}>
            {after}
        }}""",
        yes=YES,
        zero=np.array([0]),
        two=np.array([2]),
        one=ONE,
    )


def test_appending_loops_do_not_compile_for_each_iteration():
    tensor = counted("item = Mul(x, f) u = Concat<axis = 0>(v, item)")
    sequence = counted(
        "item = Mul(x, f) u = SequenceInsert(v, item)",
        "seq(float[a]) v",
        "seq(float[a]) u",
        "first",
        "first = SequenceConstruct(x)",
        "y = ConcatFromSequence<axis = 0>(z)",
    )
    for model in (tensor, sequence):
        assert compare(model, {"most": 12, "x": normal(3)}).compile_count <= 2
        assert compare(model, {"most": 100, "x": normal(3)}).compile_count <= 5
        compare(model, {"most": 0, "x": normal(3)})


def test_a_carried_value_that_grows_and_is_read():
    model = counted("total = ReduceSum(v) small = Sin(total) u = Concat<axis = 0>(v, small)")
    session = compare(model, {"most": 4, "x": normal(2)}, {"most": 0, "x": normal(2)})
    count = session.compile_count
    session.run(None, {"most": 3, "x": normal(3)})
    assert session.compile_count <= count + 2  # the body has seen these shapes; only the pieces around it are new


@pytest.mark.parametrize(
    "body",
    [
        "at = Unsqueeze(i, zero) end = Add(at, two) part = Slice(x, at, end) s = ReduceSum(part) u = Add(v, s)",
        "wave = Mul(x, f) level = Sin(wave) high = Greater(level, one) all = Not(high) kept = Compress(x, all)"
        " s = ReduceSum(kept) u = Add(v, s)",
    ],
    ids=["moving slice", "compress"],
)
def test_a_body_with_cuts_compiles_once_while_shapes_repeat(body):
    assert compare(counted(body), {"most": 60, "x": normal(70)}).compile_count <= 5


def test_a_sequence_that_grows_and_is_read():
    model = counted(
        "last = SequenceAt(v, i) item = Cos(last) u = SequenceInsert(v, item)",
        "seq(float[a]) v",
        "seq(float[a]) u",
        "first",
        "first = SequenceConstruct(x)",
        "y = ConcatFromSequence<axis = 0>(z)",
    )
    assert compare(model, {"most": 60, "x": normal(3)}).compile_count <= 3


def test_nested_control_flow_with_captures():
    inner = """u = Loop(i, yes, v) <body = b2 (int64 j, bool c2, float[n] p) => (bool go2, float[n] q) {
        go2 = Identity(c2)
        s = ReduceSum<keepdims = 0>(p)
        big = Greater(s, one)
        q = If(big) <then_branch = t () => (float[n] a) { a = Sub(p, f) },
                     else_branch = e () => (float[n] d) { d = Add(p, x) }>
    }>"""
    assert compare(counted(inner), *({"most": n, "x": np.float32([0.3, 0.4])} for n in (3, 6))).compile_count == 1


@pytest.mark.parametrize("settings", ["", ", scan_input_directions = [1, 0], scan_output_directions = [1]"])
def test_scan_axes_and_directions(settings):
    model = parse(
        f"""g (float[2] h, float[2, n] a, float[n, 2] b) => (float[2] last, float[2, n] all) {{
            last, all = Scan(h, a, b) <num_scan_inputs = 2, scan_input_axes = [1, 0], scan_output_axes = [1]{settings},
            body = s (float[2] v, float[2] p, float[2] q) => (float[2] u, float[2] out) {{
                m = Mul(v, p)
                u = Add(m, q)
                out = Mul(u, w)
            }}>
        }}""",
        w=normal(2, seed=3),
    )
    session = compare(model, {"h": normal(2), "a": normal(2, 5), "b": normal(5, 2)})
    with pytest.raises(suture.SutureError, match=r"different lengths: \[5, 4\]"):
        session({"h": normal(2), "a": normal(2, 5), "b": normal(4, 2)})


def test_sequences_and_optionals_as_inputs_and_outputs():
    model = parse(
        """g (seq(float[n]) s, optional(float[2]) o, int64 at) => (seq(float[n]) out, float[n] item, bool has) {
            item = SequenceAt(s, at)
            mapped = SequenceMap(s) <body = m (float[n] e) => (float[n] r) { r = Neg(e) }>
            out = SequenceInsert(mapped, item)
            has = OptionalHasElement(o)
        }"""
    )
    ragged, even = [normal(1), normal(3), normal(0)], [normal(2, seed=k) for k in range(20)]
    session = compare(model, {"s": ragged, "o": normal(2), "at": -2}, {"s": ragged, "at": 0}, {"s": even, "at": 17})
    for items in (ragged, even):
        with pytest.raises(suture.SutureError, match="position 20 is out of range"):
            session({"s": items, "o": None, "at": 20})
    with pytest.raises(suture.SutureError, match="input 's': expected float32, found float64"):
        session({"s": [np.ones(2)], "at": 0})


@pytest.mark.parametrize(
    "body",
    [
        "u = Mul(v, x)",
        "p = Mul(v, x) s = ReduceSum(p) big = Greater(s, one) u = If(big) "
        "<then_branch = t () => (float[n] a) { a = Sin(p) }, else_branch = e () => (float[n] d) { d = Add(p, x) }>",
        "item = Mul(x, x) u = Concat<axis = 0>(v, item)",
        "total = ReduceSum(v) small = Tanh(total) u = Concat<axis = 0>(v, small)",
    ],
    ids=["plain", "if", "appending", "growing"],
)
def test_gradient_through_a_fed_trip_count(body):
    model = counted(body, after="y = ReduceSum(z)")
    forward = suture.compile(model)
    backward = suture.compile(passes.Pipeline([passes.Gradient(of="y", wrt=["x"])]).run(suture.load(model)))
    x, step = np.float32([0.9, 0.7]), np.float32([1e-3, -2e-3])
    for most in (1, 3):
        high, low = (forward.run(None, {"most": most, "x": x + sign * step})[0] for sign in (1, -1))
        (found,) = backward.run(["x_grad"], {"most": most, "x": x, "y_grad": np.float32([1])})
        np.testing.assert_allclose(found @ step, (high - low) / 2, rtol=2e-2)


def test_loops_that_compute_or_capture_a_shape():
    model = parse(
        """g (float[n] x, float[2] wanted) => (float[a, b] y, float[c, d] z) {
            size = Shape(x)
            rows = Loop(two, yes, size) <body = b (int64 i, bool c, int64[1] v) => (bool go, int64[1] u) {
                go = Identity(c)
                u = Div(v, two)
            }>
            shape = Concat<axis = 0>(rows, rest)
            y = Reshape(x, shape)
            other = Cast<to = 7>(wanted)
            first = Reshape(x, other)
            z = Loop(two, yes, first) <body = b2 (int64 j, bool c2, float[c, d] p) => (bool go2, float[c, d] q) {
                go2 = Identity(c2)
                again = Reshape(x, other)
                q = Mul(p, again)
            }>
        }""",
        two=np.int64(2),
        yes=YES,
        rest=np.array([-1]),
    )
    assert compare(model, {"x": normal(12), "wanted": np.float32([2, 6])}).compile_count == 2
