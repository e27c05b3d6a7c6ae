"""Rules whose forms are too many to list, on drawn attributes and broadcasts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.passes.gradients.checking import case, check

few = settings(max_examples=12)


def pair(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def sizes(shape):
    return ",".join(map(str, shape))


@few
@given(st.sampled_from(["Add", "Mul", "Div", "Pow", "Max"]), mutually_broadcastable_shapes(num_shapes=2, max_side=3))
def test_broadcasts(op, shapes):
    first, second = (f"{sizes(shape)} in 0.5:2" for shape in shapes.input_shapes)
    check(case(f"{op}(a, b)", a=first, b=second))


@few
@given(st.booleans(), pair(1, 3), pair(1, 3), pair(1, 2), pair(0, 2), pair(0, 2), st.integers(1, 2))
@pytest.mark.slow
def test_convolutions(is_transposed, kernel, strides, dilations, before, after, group):
    form = f"strides={strides}, dilations={dilations}, pads={before + after}, group={group}"
    if is_transposed:
        op, channels = f"ConvTranspose<{form}, output_padding={[stride - 1 for stride in strides]}>", [4, 3]
    else:
        op, channels = f"Conv<{form}>", [6, 4 // group]
    check(case(f"{op}(x, w)", x="N,4,H,W", w=sizes(channels + kernel), smallest=5))


@few
@given(
    st.sampled_from(["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<"]),
    *(pair(2, 3), pair(1, 3), pair(0, 1), pair(0, 1), st.integers(0, 1)),
)
def test_pools(op, kernel, strides, before, after, ceil_mode):
    form = f"kernel_shape={kernel}, strides={strides}, pads={before + after}, ceil_mode={ceil_mode}"
    check(case(f"{op}{form}>(x)", x="N,2,H,W", smallest=4))


@few
@given(st.lists(st.text("ijk", min_size=1, max_size=3), min_size=1, max_size=2), st.data())
def test_einsum(subscripts, data):
    result = data.draw(st.lists(st.sampled_from(sorted(set("".join(subscripts)))), unique=True))
    operands = {name: ",".join(text.translate(str.maketrans("ijk", "AB3"))) for name, text in zip("ab", subscripts)}
    equation = f"{','.join(subscripts)}->{''.join(result)}"
    check(case(f'Einsum<equation="{equation}">({", ".join(operands)})', **operands))
