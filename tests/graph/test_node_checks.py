"""A malformed node is refused by name, before any pass or rule can trip over it."""

import numpy as np
import pytest
from onnx import helper

import suture
from tests.support import assert_same_outputs, normal, parse, run_onnxruntime

BRANCH = "b () => (float[2] z) { z = Neg(x) }"
MALFORMED = {
    'y = Cast<to=1>("")': "Cast.* lacks input 0, 'input'",
    'y = Concat<axis=0>(x, "", x)': "Concat.* lacks input 1",
    "y = If<then_branch=1, else_branch=1>(c)": "If.*expected graph for the attribute '.*_branch', found 1",
    f"y, other = If<then_branch={BRANCH}, else_branch={BRANCH}>(c)": "to have 0 inputs and 2 outputs, found 0 and 1",
    f'y = Loop<body={BRANCH}>("", c, x)': "Loop.*its body to have 3 inputs and 2 outputs",
    "y = Softmax<axis=1.5>(x)": "expected int for the attribute 'axis', found 1.5",
    "y = Transpose<perm=0>(x)": "expected ints for the attribute 'perm'",
    'y = LeakyRelu<alpha="small">(x)': "expected float for the attribute 'alpha'",
    "y = LayerNormalization<axis=-2147483648>(x, x)": "no tensor has more than 64 axes",
    "y = Constant()": "expected one attribute with its value, found 0",
    "y = com.microsoft.Attention(x, x)": "Attention.*num_heads",
    "y = BatchNormalization(x, x, x, x)": "expected 5 inputs, found 4",
    'y = com.microsoft.BiasGelu("", x)': "BiasGelu.* lacks its input",
    'y = com.microsoft.QuickGelu<alpha="small">(x)': "QuickGelu.*expected float for the attribute 'alpha'",
}


@pytest.mark.parametrize("nodes", MALFORMED)
def test_malformed_node(nodes):
    with pytest.raises(suture.SutureError, match=MALFORMED[nodes]):
        suture.compile(parse(f"g (float[2] x, bool c) => (float[2] y) {{ {nodes} }}"))


def test_a_functions_nodes_are_checked_with_the_attributes_of_the_call():
    function = '<domain: "l", opset_import: ["": 21]> F <a> (x) => (y) { y = Softmax<axis: int = @a>(x) }'
    model = parse(f'g (float[2] x) => (float[2] y) {{ y = l.F<a="last">(x) }} {function}', imports=', "l": 1')
    with pytest.raises(suture.SutureError, match=r"Softmax.*expected int for the attribute 'axis', found 'last'"):
        suture.compile(model)


def test_a_whole_number_serves_as_a_float():
    model = parse("g (float[2] x) => (float[2] y) { y = LeakyRelu<alpha=2>(x) }")
    assert suture.compile(model).run(None, {"x": np.float32([-1, 1])})[0].tolist() == [-2, 1]


@pytest.mark.parametrize("node", ["com.microsoft.Gelu(x)", "ai.onnx.ml.Binarizer(x)"])
def test_a_domain_need_not_be_imported(node):
    model, feed = parse(f"g (float[3] x) => (float[3] y) {{ y = {node} }}"), {"x": normal(3)}
    assert_same_outputs(suture.compile(model)(feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("op, domain", [("Op\x1b]0;title\x07", ""), ("Op", "a\x9b2J\r")])
def test_an_error_holds_no_control_character_of_the_file(op, domain):
    model = parse("g (float[2] x) => (float[2] y) { }")
    model.graph.node.append(helper.make_node(op, ["x"], ["y"], domain=domain))
    with pytest.raises(suture.SutureError, match=r"\\x[19]b") as caught:
        suture.compile(model)
    assert str(caught.value).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "nodes, opset, message",
    [
        ("y = GroupNormalization(x, x, x)", 17, "GroupNormalization.* is not valid at opset 17.*num_groups"),
        ("q = SequenceConstruct(x) y = Sigmoid(q)", 21, r"Sigmoid.* cannot take \(list\)"),
        ("h, y, v = BatchNormalization(x, x, x, x, x)", 21, "BatchNormalization.*no output for 'y'"),
    ],
)
def test_what_no_schema_tells_is_refused_by_name_too(nodes, opset, message):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", opset)
    with pytest.raises(suture.SutureError, match=message):
        suture.compile(model, pipeline=suture.passes.Pipeline([])).run(None, {"x": normal(2)})


def test_an_initializer_needs_a_name():
    with pytest.raises(suture.SutureError, match="an initializer with no name"):
        suture.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", **{"": normal(2)}))
