import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import suture
from tests.lowering.tracing.support import compare
from tests.support import normal, parse


def mask_of(count, seed=0):
    return (np.random.default_rng(seed).permutation(12) < count).reshape(3, 4)


def test_masked_selection_is_right_each_time():
    model = parse(
        """g (float[3, 4] x, bool[3, 4] mask) => (float[n] y) {
            at = NonZero(mask)
            rows = Transpose(at)
            y = GatherND(x, rows)
        }"""
    )
    feeds = [{"x": normal(3, 4, seed=k), "mask": mask_of(count, k)} for k, count in enumerate([3, 5, 0, 3, 5])]
    assert compare(model, *feeds).compile_count == 1 + 3


def test_independent_sizes_share_one_cut():
    model = parse(
        """g (float[3, 4] x, bool[3, 4] a, bool[3, 4] b) => (float[n] y, int64[2, m] second) {
            first = NonZero(a)
            rows = Transpose(first)
            y = GatherND(x, rows)
            second = NonZero(b)
        }"""
    )
    assert compare(model, {"x": normal(3, 4), "a": mask_of(2), "b": mask_of(7)}).compile_count == 2


def test_a_predicted_length_cuts_once_for_all_its_readers():
    model = parse(
        """g (float[3] x) => (float[n, 2] y) {
            total = ReduceSum<keepdims = 0>(x)
            length = Cast<to = 7>(total)
            steps = Range(zero, length, one)
            ramp = Cast<to = 1>(steps)
            twice = Concat<axis = 0>(ramp, ramp)
            rows = Unsqueeze(length, axes)
            shape = Concat<axis = 0>(rows, two)
            grid = Reshape(twice, shape)
            y = Mul(grid, total)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        two=np.array([2]),
        axes=np.array([0]),
    )
    feeds = [{"x": np.float32(x)} for x in ([1, 2, 0.5], [1, 1, 1.25], [4, 1, 0])]
    assert compare(model, *feeds).compile_count == 1 + 2


def test_a_fed_shape_needs_no_cut_and_is_never_stale():
    model = parse(
        "g (float[12] x, int32[2] s) => (float[a, b] y) { shape = Cast<to = 7>(s) y = Reshape(x, shape) }",
    )
    session, shape = suture.compile(model), np.int32([3, 4])
    for wanted in ([3, 4], [6, 2], [3, 4]):
        shape[:] = wanted
        assert session({"x": normal(12), "s": shape})["y"].shape == tuple(wanted)
    assert session.compile_count == 2


def test_initializers_that_are_inputs_can_be_fed():
    model = parse(
        "g (float[6] x, int64[2] s, float[6] w) => (float[a, b] y) { z = Mul(x, w) y = Reshape(z, s) }",
        s=np.array([2, 3]),
        w=normal(6, seed=1),
    )
    x = {"x": normal(6)}
    compare(model, x, {**x, "s": np.array([6, 1])}, {**x, "w": normal(6, seed=2)}, x)


def test_a_large_constant_node_is_an_argument(tmp_path):
    values = ", ".join(map(str, range(5000)))
    model = parse(
        f"g (float[1] x) => (float[5000] y) {{ c = Constant<value = float[5000] {{{values}}}>() y = Add(x, c) }}"
    )
    (y,) = suture.compile(model, dump_dir=tmp_path).run(None, {"x": np.float32([1])})
    assert y.tolist() == list(range(1, 5001))
    (module,) = tmp_path.glob("*.stablehlo.mlir")
    assert module.stat().st_size < 10_000


SLICE = parse(
    """g (float[5, 4] x, float[2] a, float[2] b, int64[2] steps) => (float[n, m] y) {
        starts = Cast<to = 7>(a)
        ends = Cast<to = 7>(b)
        y = Slice(x, starts, ends, axes, steps)
    }""",
    axes=np.array([-1, 0]),
)
BOUNDS = st.lists(st.integers(-7, 7) | st.sampled_from([-(2**40), 2**40]), min_size=2, max_size=2)


@given(BOUNDS, BOUNDS, st.lists(st.sampled_from([1, 2, -1, -3]), min_size=2, max_size=2))
def test_a_slice_whose_bounds_are_data(starts, ends, steps):
    compare(SLICE, {"x": normal(5, 4), "a": np.float32(starts), "b": np.float32(ends), "steps": np.array(steps)})


def test_a_fed_offset_does_not_compile_again():
    model = parse(
        """g (float[9, 2] x, int64 offset) => (float[n, 2] window, int64[m] positions) {
            limit = Add(offset, three)
            positions = Range(offset, limit, two)
            start = Unsqueeze(offset, zero)
            end = Unsqueeze(limit, zero)
            window = Slice(x, start, end)
        }""",
        zero=np.array([0]),
        two=np.int64(2),
        three=np.int64(3),
    )
    session = compare(model, *({"x": normal(9, 2), "offset": offset} for offset in range(7)))
    assert session.compile_count == 2
    assert session({"x": normal(9, 2), "offset": 8})["window"].shape == (1, 2)


@pytest.mark.parametrize("attributes", ["sorted = 1", "sorted = 0", "axis = 0, sorted = 0", "axis = -1"])
def test_unique(attributes):
    model = parse(f"g (float[6, 2] x) => (y, i, j, n) {{ y, i, j, n = Unique<{attributes}>(x) }}")
    compare(model, *({"x": np.random.default_rng(k).integers(0, 2 + k, (6, 2)).astype(np.float32)} for k in range(2)))


@settings(max_examples=6)
@given(st.integers(0, 1), st.sampled_from([0, 2, 2**62]), st.sampled_from([0, 0.2, 0.6]), st.integers(0, 99))
@pytest.mark.slow
def test_non_max_suppression(centered, most, threshold, seed):
    model = parse(
        f"""g (float[2, 9, 4] boxes, float[2, 3, 9] scores, int64[1] most, float[1] iou, float[1] least)
        => (y) {{ y = NonMaxSuppression<center_point_box = {centered}>(boxes, scores, most, iou, least) }}"""
    )
    feed = {"boxes": abs(normal(2, 9, 4, seed=seed)), "scores": normal(2, 3, 9, seed=seed).round(1)}
    compare(model, feed | {"most": np.array([most]), "iou": np.float32([threshold]), "least": np.float32([-0.5])})
