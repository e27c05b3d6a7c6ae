"""What `infer_types` proves is what the lowering computes, whatever ONNX infers or the file declares."""

import jax
import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from onnx import helper

import suture
from suture.graph import infer_types, normalize
from suture.lowering import Program
from suture.lowering.tracing.context import Target, Trace, tracing
from suture.passes import Gradient, Pipeline
from tests.lowering.ops.support import Fixed, one_node, row
from tests.support import normal, parse


def inferred(model):
    normalize(model := suture.load(model))
    infer_types(model)
    return model.graph.outputs[0].dims


def computed(model, feed):
    """Without a compile, and without Simplify, which asks the inference."""
    program = Program(suture.load(model))
    with tracing(Trace(Target())):
        weights = [tensor.values for tensor in program.weights]
        return jax.eval_shape(lambda feed: program.outputs(program.evaluate(weights, feed)), feed)["y0"].shape


@pytest.mark.parametrize(
    "op, operands, options",
    [
        row("Resize", normal(2, 10), None, Fixed([1, 2.8])),
        row("Upsample", normal(1, 1, 2, 10), scales=[1.0, 1.0, 1.0, 2.8], opset=7),
        row("Squeeze", normal(1, 3, 1), []),
        row("STFT", normal(1, 16, 1), Fixed(2, np.int64), normal(8)),
        row("Einsum", normal(1, 3, 4), normal(2, 1, 4), equation="abc,abc->ab"),
        row("ConvTranspose", normal(1, 1, 5), normal(1, 2, 2), strides=[4], output_shape=[2]),
    ],
)
def test_forms_that_onnx_infers_wrongly(op, operands, options):
    model, feed = one_node(op, *operands, **options)
    for found, size in zip(inferred(model), computed(model, feed), strict=True):
        assert found == size or not isinstance(found, int)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
@given(
    size=st.integers(1, 9),
    kernel=st.integers(1, 4),
    stride=st.integers(1, 4),
    pads=st.lists(st.integers(0, 2), min_size=2, max_size=2),
    auto_pad=st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER"]),
    extra=st.integers(0, 1),
)
@example(size=5, kernel=2, stride=2, pads=[1, 1], auto_pad="NOTSET", extra=1)
@example(size=5, kernel=3, stride=2, pads=[0, 0], auto_pad="SAME_UPPER", extra=1)
def test_windows(op, size, kernel, stride, pads, auto_pad, extra):
    own = {"Conv": {}, "ConvTranspose": {"output_padding": [extra]}}.get(op, {"ceil_mode": extra})
    operands = [normal(1, 1, size), *([normal(1, 1, kernel)] if op.startswith("Conv") else [])]
    model, feed = one_node(op, *operands, kernel_shape=[kernel], strides=[stride], pads=pads, auto_pad=auto_pad, **own)
    try:
        shape = computed(model, feed)
    except suture.SutureError:
        assume(False)
    assume(0 not in shape)
    assert inferred(model) == shape


def test_the_gradient_of_a_mean_counts_the_windows_that_there_are():
    pool = "AveragePool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)"
    model = parse(f"g (float[1,1,5] x) => (float y) {{ p = {pool} y = ReduceMean<keepdims=0>(p) }}", opset=19)
    found = suture.compile(Pipeline([Gradient(wrt="x")]).run(model))({"x": normal(1, 1, 5)})["x_grad"]
    np.testing.assert_allclose(found.ravel(), np.array([1, 0.5, 0.5, 0.5, 0.5]) / 3, 1e-6)


@pytest.mark.parametrize("declared", ["float[1, seqlen]", "float", "float[9, 9, 9]", "double[5, 1, 3]"])
def test_a_stale_output_takes_the_cotangent_of_what_is_computed(declared):
    model = parse(f"g (float[T,1,4] x) => ({declared} y) {{ y = MatMul(x, w) }}", w=normal(4, 3))
    x, dy = normal(5, 1, 4), normal(5, 1, 3)
    found = suture.compile(Pipeline([Gradient(wrt="w")]).run(model))({"x": x, "y_grad": dy})["w_grad"]
    np.testing.assert_allclose(found, x[:, 0].T @ dy[:, 0], 1e-5)


def test_a_stale_rank_inside_the_graph_decides_nothing():
    model = parse("g (float[2,3] x) => (int64 y) <float[6] h> { h = Relu(x) s = Shape(h) y = Size(s) }")
    assert suture.compile(model).run(None, {"x": normal(2, 3)})[0] == 2


def test_a_declared_rank_counts_where_none_can_be_worked_out():
    model = parse("g (float[6] x) => (float[7] y, float[7,7] z) { h = my.Op(x) y = Relu(h) z = my.Op(x) }")
    model.graph.value_info.append(helper.make_tensor_value_info("h", 1, [1, 2, 3]))
    infer_types(model := suture.load(model))
    assert [(tensor.dtype, tensor.rank) for tensor in model.graph.outputs] == [(np.float32, 3), (np.float32, 2)]
