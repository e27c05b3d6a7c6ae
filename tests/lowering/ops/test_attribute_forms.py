"""Attribute forms beyond ONNX's own cases, drawn at random and compared with onnxruntime."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from tests.lowering.ops.support import Fixed, check, integers, run
from tests.support import normal

flags = st.integers(0, 1)
INT64 = np.iinfo(np.int64)
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


def one_of(*options):
    return st.sampled_from(options)


def each(rank, low, high):
    return st.lists(st.integers(low, high), min_size=rank, max_size=rank)


def shapes(smallest=1, rank=(1, 3)):
    return st.lists(st.integers(smallest, 5), min_size=rank[0], max_size=rank[1])


@st.composite
def some_axes(draw, rank):
    axes = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    return [axis - rank * draw(flags) for axis in axes]


@st.composite
def windows(draw):
    """Spatial sizes, and the attributes of a window that fits them."""
    rank = draw(st.integers(1, 3))
    kernel, attrs = draw(each(rank, 1, 3)), {"strides": draw(each(rank, 1, 3))}
    if auto_pad := draw(one_of(None, None, "SAME_UPPER", "SAME_LOWER", "VALID")):
        # onnxruntime has no dilations with auto_pad, and crops where a stride is longer than the kernel.
        attrs = {"auto_pad": auto_pad, "strides": list(map(min, attrs["strides"], kernel))}
    else:
        attrs |= {"dilations": draw(each(rank, 1, 2)), "pads": [draw(st.integers(0, k - 1)) for k in kernel * 2]}
    return draw(each(rank, 5, 8)), {"kernel_shape": kernel, **attrs}


@given(windows(), st.integers(1, 2), flags)
def test_conv(window, group, has_bias):
    sizes, attrs = window
    bias = [normal(4)] * has_bias
    check("Conv", normal(2, 2 * group, *sizes), normal(4, 2, *attrs["kernel_shape"]), *bias, group=group, **attrs)


@given(windows(), st.integers(1, 2), st.data())
def test_conv_transpose(window, group, data):
    sizes, attrs = window
    if "pads" in attrs:
        attrs["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in attrs["strides"]]
    x, w = normal(2, 4, *sizes), normal(4, 3, *attrs["kernel_shape"])
    check("ConvTranspose", x, w, normal(3 * group), group=group, **attrs)


@given(each(2, 8, 11), one_of("NOTSET", "SAME_UPPER", "SAME_LOWER"))
def test_conv_transpose_to_a_shape(shape, auto_pad):
    check(
        "ConvTranspose", normal(1, 2, 5, 5), normal(2, 3, 3, 3), strides=[2, 2], output_shape=shape, auto_pad=auto_pad
    )


@given(windows(), flags, flags, st.integers(1, 2))
def test_max_pool(window, ceil_mode, order, outputs):
    sizes, attrs = window
    ties = integers(2, 2, *sizes, dtype=np.float32)
    check("MaxPool", ties, outputs=outputs, ceil_mode=ceil_mode, storage_order=order, **attrs)


@given(windows(), flags, flags)
def test_average_pool(window, ceil_mode, include):
    sizes, attrs = window
    check("AveragePool", normal(2, 2, *sizes), ceil_mode=ceil_mode, count_include_pad=include, **attrs)


@given(windows(), flags, st.integers(1, 3))
def test_lp_pool(window, ceil_mode, p):
    sizes, attrs = window
    check("LpPool", normal(2, 2, *sizes), ceil_mode=ceil_mode, p=p, **attrs)


transformations = one_of("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
factors = st.lists(one_of(0.3, 0.5, 0.7, 1.5, 2, 2.6, 3), min_size=2, max_size=2)
scales = factors.map(lambda spatial: (None, Fixed([1, 1, *spatial])))
targets = st.one_of(each(2, 1, 14).map(lambda sizes: (None, None, [1, 2, *sizes])), scales)
HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda position: math.ceil(position - HALF),
    "round_prefer_ceil": lambda position: math.floor(position + HALF),
}


@given(st.integers(1, 64), st.integers(2, 64), transformations, one_of(*ROUNDINGS))
@example(20, 6, "half_pixel", "round_prefer_ceil")
@example(26, 64, "asymmetric", "floor")
@example(7, 1, "half_pixel", "floor")
def test_resize_nearest_by_sizes(old, new, transformation, rounding):
    """Against the definition in fractions, since onnxruntime's float32 misses some exact ties."""
    source = {
        "align_corners": lambda at: Fraction(at * (old - 1), new - 1),
        "asymmetric": lambda at: Fraction(at * old, new),
    }.get(transformation, lambda at: (at + HALF) * old / new - HALF)
    attrs = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    found = run("Resize", np.arange(old, dtype=np.float32), None, None, [new], **attrs)
    assert found.tolist() == [min(max(ROUNDINGS[rounding](source(at)), 0), old - 1) for at in range(new)]


@given(each(2, 4, 10), scales, transformations, one_of(*ROUNDINGS))
def test_resize_nearest_by_scales(sizes, target, transformation, rounding):
    check("Resize", normal(1, 2, *sizes), *target, coordinate_transformation_mode=transformation, nearest_mode=rounding)


@given(each(2, 4, 10), targets, transformations, one_of("linear", "cubic"), flags, flags)
def test_resize_interpolating(sizes, target, transformation, mode, antialias, exclude):
    attrs = {"mode": mode, "antialias": antialias, "exclude_outside": exclude if mode == "cubic" else 0}
    check("Resize", normal(1, 2, *sizes), *target, coordinate_transformation_mode=transformation, **attrs)


@given(shapes(4), one_of("constant", "edge", "reflect", "wrap"), st.data())
def test_pad(shape, mode, data):
    axes = data.draw(some_axes(len(shape)))
    pads = data.draw(each(2 * len(axes), -1, 2 if mode != "reflect" else 1))
    check("Pad", normal(*shape), pads, np.float32(7), axes, mode=mode)


@given(shapes(0), st.data())
def test_slice(shape, data):
    axes = data.draw(some_axes(len(shape)))
    bound = st.one_of(st.integers(-7, 7), st.just(INT64.min))
    starts, ends, steps = ([data.draw(kind) for _ in axes] for kind in (bound, bound, one_of(1, 1, 2, 9, -1, -2)))
    check("Slice", normal(*shape), starts, ends, axes, steps)


@given(one_of(*REDUCTIONS), shapes(), one_of(np.float32, np.float64, np.int32), flags, flags, st.data())
def test_reductions(name, shape, dtype, keepdims, noop, data):
    assume(dtype != np.int32 or name not in ("LogSumExp", "Prod"))
    axes = data.draw(st.one_of(st.just([]), some_axes(len(shape))))
    x = (normal(*shape) * (9 if dtype == np.int32 else 1)).astype(dtype)
    check(f"Reduce{name}", x, axes, keepdims=keepdims, noop_with_empty_axes=noop)


@given(shapes(2), flags, one_of(np.float32, np.int64), st.data())
def test_top_k_with_ties(shape, largest, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, k = integers(*shape, low=-2, high=3, dtype=dtype), data.draw(st.integers(0, shape[axis]))
    check("TopK", x, [k], outputs=2, axis=axis, largest=largest)


@given(one_of("nearest", "linear", "cubic"), one_of("zeros", "border", "reflection"), flags)
@pytest.mark.slow
def test_grid_sample(mode, padding, align):
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": align}
    check("GridSample", normal(2, 3, 4, 5), 1.5 * normal(2, 3, 6, 2), tolerance=1e-4, **attrs)


@given(one_of("avg", "max"), one_of("half_pixel", "output_half_pixel"), one_of(0, 2))
def test_roi_align(mode, transformation, ratio):
    rois = np.array([[0, 0, 9, 7], [2.5, 1, 3, 1.2], [-6, -3, 30, 21], [4, 4, 4, 4]], np.float32)
    attrs = {"mode": mode, "coordinate_transformation_mode": transformation, "sampling_ratio": ratio}
    images = np.array([1, 0, 1, 0])
    check("RoiAlign", normal(2, 3, 6, 8), rois, images, output_height=2, output_width=3, spatial_scale=0.7, **attrs)
