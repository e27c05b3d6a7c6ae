"""The table of traits, against what the ops really do."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, defs, helper, numpy_helper

import suture
from suture import passes
from suture.graph import infer_types
from suture.graph.traits import axis_map, flops, is_heavy, mixed_axes
from suture.graph.traits.table import TRAITS
from suture.lowering.registry import RULES
from tests.support import normal, run_onnxruntime


def single(op, shapes, constants=(), dtype=np.float32, outputs=1, **attrs):
    """A model of one node, and that node. A shape of None omits the input."""
    names = ["" if shape is None else f"x{k}" for k, shape in enumerate(shapes)]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [helper.make_tensor_value_info(name, kind, shape) for name, shape in zip(names, shapes) if name]
    values = [numpy_helper.from_array(np.array(value)) for value in constants]
    nodes = [helper.make_node("Constant", [], [f"c{k}"], value=value) for k, value in enumerate(values)]
    results = [f"y{k}" for k in range(outputs)]
    nodes.append(helper.make_node(op, [*names, *(node.output[0] for node in nodes)], results, **attrs))
    result = helper.make_tensor_value_info("y0", TensorProto.FLOAT if dtype == np.float32 else TensorProto.INT32, None)
    graph = helper.make_graph(nodes, "g", inputs, [result])
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    model = suture.load(proto)
    infer_types(model)
    return proto, model.graph.nodes[-1]


def test_every_row_names_an_op():
    assert {kind for kind in TRAITS if not defs.has(kind) and kind not in RULES} == set()


@pytest.mark.parametrize(
    ("op", "shapes", "constants", "attrs"),
    [
        ("Add", [(2, 1, 4), (3, 4)], [], {}),
        ("Transpose", [(2, 3, 4)], [], {"perm": [1, 2, 0]}),
        ("Transpose", [(2, 3, 4)], [], {}),
        ("Concat", [(2, 3, 4), (2, 2, 4)], [], {"axis": -2}),
        ("Slice", [(2, 5, 4)], [[1], [4], [-2]], {}),
        ("Softmax", [(2, 3, 4)], [], {"axis": 1}),
        ("LayerNormalization", [(2, 3, 4), (3, 4)], [], {"axis": 1}),
        ("ReduceSum", [(2, 3, 4)], [[0]], {"keepdims": 0}),
        ("ReduceMean", [(2, 3, 4)], [[-1, 0]], {}),
        ("Conv", [(2, 3, 5), (4, 3, 3)], [], {}),
        ("MatMul", [(2, 1, 3, 4), (5, 4, 2)], [], {}),
        ("MatMul", [(4,), (5, 4, 2)], [], {}),
        ("MatMul", [(5, 3, 4), (4,)], [], {}),
        ("Gemm", [(4, 3), (2, 4), (2,)], [], {"transA": 1, "transB": 1}),
        ("Einsum", [(2, 3, 4), (4, 5)], [], {"equation": "...ik, kj -> j...i"}),
        ("Einsum", [(3, 4), (4, 2)], [], {"equation": "ba,ac"}),
    ],
)
def test_an_index_along_a_labelled_axis_reaches_only_that_index_of_the_result(op, shapes, constants, attrs):
    proto, node = single(op, shapes, constants, **attrs)
    feed = {f"x{k}": normal(*shape) for k, shape in enumerate(shapes)}
    axes, y = axis_map(node), run_onnxruntime(proto, feed)["y0"]
    assert axes.rank == y.ndim
    carried = [(label, k, axis) for label in range(y.ndim) for k, axis in axes.members(label) if shapes[k][axis] > 1]
    assert carried
    for label, k, axis in carried:
        changed = feed[f"x{k}"].copy()
        np.moveaxis(changed, axis, 0)[1] **= 2
        moved = np.moveaxis(run_onnxruntime(proto, feed | {f"x{k}": changed})["y0"] != y, label, 0)
        assert [index for index, part in enumerate(moved) if part.any()] == [1]


@given(st.lists(st.integers(-3, 2), max_size=3, unique_by=lambda axis: axis % 3))
def test_a_reduction_mixes_the_axes_that_it_shrinks(axes):
    proto, node = single("ReduceSum", [(2, 3, 4)], [np.array(axes, np.int64)])
    y = run_onnxruntime(proto, {"x0": normal(2, 3, 4)})["y0"]
    assert mixed_axes(node) == tuple(axis for axis, size in enumerate(y.shape) if size == 1)


def traced_flops(proto):
    """Of the products and convolutions that JAX is asked for."""

    def count(jaxpr):
        total = 0
        for eqn in jaxpr.eqns:
            shapes, size = [var.aval.shape for var in eqn.invars], eqn.outvars[0].aval.size
            if eqn.primitive.name == "dot_general":
                total += 2 * size * np.prod([shapes[0][axis] for axis in eqn.params["dimension_numbers"][0][0]])
            elif eqn.primitive.name == "conv_general_dilated":
                total += 2 * size * np.prod(shapes[1]) // shapes[1][eqn.params["dimension_numbers"].rhs_spec[0]]
            elif "jaxpr" in eqn.params:
                total += eqn.params.get("length", 1) * count(eqn.params["jaxpr"])
        return total

    function, weights = suture.to_jax(proto)
    feed = {x.name: np.zeros([d.dim_value for d in x.type.tensor_type.shape.dim], "f4") for x in proto.graph.input}
    return count(jax.make_jaxpr(function)(weights, feed))


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("MatMul", [(2, 1, 3, 4), (5, 4, 7)], {}),
        ("Gemm", [(4, 3), (2, 4), (2,)], {"transA": 1, "transB": 1}),
        ("Einsum", [(2, 3, 4), (2, 5, 4)], {"equation": "...qd,...kd->...qk"}),
        ("Einsum", [(2, 3), (3, 4), (4, 5)], {"equation": "ab,bc,cd->ad"}),
        ("Conv", [(2, 4, 9, 9), (6, 2, 3, 3)], {"group": 2, "strides": [2, 2]}),
        ("LSTM", [(5, 2, 3), (2, 16, 3), (2, 16, 4)], {"hidden_size": 4, "direction": "bidirectional"}),
        ("GRU", [(2, 5, 3), (1, 12, 3), (1, 12, 4)], {"hidden_size": 4, "layout": 1}),
        ("Attention", [(2, 3, 32), (2, 5, 16), (2, 5, 8)], {"q_num_heads": 4, "kv_num_heads": 2}),
        ("Attention", [(2, 4, 3, 8), (2, 2, 3, 8), (2, 2, 3, 8), None, (2, 2, 6, 8), (2, 2, 6, 8)], {"outputs": 3}),
    ],
)
def test_flops_are_those_of_the_lowering(op, shapes, attrs):
    proto, node = single(op, shapes, **attrs)
    assert is_heavy(node)
    assert flops(node) == traced_flops(proto)


def test_a_quantized_product_counts_as_its_float_twin():
    assert flops(single("MatMulInteger", [(3, 4), (4, 5), ()], dtype=np.uint8)[1]) == 2 * 3 * 4 * 5
    assert flops(single("ConvInteger", [(1, 2, 5), (3, 2, 2)], dtype=np.uint8)[1]) == 2 * 12 * 4
    assert flops(single("QLinearMatMul", [(3, 4), (), (), (4, 5), (5,), (5,), (), ()])[1]) == 2 * 3 * 4 * 5


def test_each_gradient_of_a_convolution_costs_what_it_does():
    proto, node = single("Conv", [(2, 4, 9, 9), (6, 4, 3, 3)])
    model = passes.Pipeline([passes.Gradient(of="y0", wrt=["x0", "x1"])]).run(proto)
    infer_types(model)
    assert [flops(each) for each in model.graph.nodes if is_heavy(each)] == [flops(node)] * 3
    assert not is_heavy(single("Softmax", [(2, 3)])[1])
