"""The small valid models that the fuzzer spoils, each with inputs for it."""

import functools

import numpy as np
import onnx
from onnx import numpy_helper

from tests.graph.normalize.cases import codes, one_node
from tests.graph.normalize.test_attention import grouped
from tests.graph.normalize.test_float_ops import CASES
from tests.graph.normalize.test_quantized_ops import ROUNDED
from tests.lowering.ops.random_graphs import RandomGraph
from tests.lowering.ops.support import node_cases
from tests.support import normal, parse

_MAX_BYTES = 4096
_X = normal(2, 3, 8)
_FUSED = [
    ("Attention", [_X, normal(8, 24), normal(24), np.ones((2, 3), np.int32)], {"num_heads": 2, "stored": [1, 2]}),
    ("MultiHeadAttention", [_X, _X, _X], {"num_heads": 2, "stored": [1, 2]}),
    ("RotaryEmbedding", [_X, np.array([2]), normal(9, 4), normal(9, 4)], {"stored": [1, 2, 3]}),
    (
        "MatMulNBits",
        [_X, codes(6, 1, 8), normal(6, 1)],
        {"K": 8, "N": 6, "bits": 4, "block_size": 16, "stored": [1, 2]},
    ),
    ("MatMulBnb4", [_X, codes(24), normal(3)], {"K": 8, "N": 6, "block_size": 16, "quant_type": 1, "stored": [1, 2]}),
    ("GatherBlockQuantized", [codes(5, 8), np.array([4]), normal(5, 1)], {"block_size": 16, "stored": [0, 2]}),
]
_STRUCTURES = [
    """g (float[n,4] x) => (float[n,4] y) { s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)
    y = If<then_branch = t () => (float[n,4] a) { a = MatMul(x, w) },
           else_branch = e () => (float[n,4] b) <float[1] k = {2}> { b = Mul(x, k) }>(c) }""",
    """g (float[n,4] x) => (float[n,4] y, float[3,n,4] all) { y, all = Loop<body = b (int64 i, bool c, float[n,4] h)
    => (bool d, float[n,4] next, float[n,4] each) { d = Identity(c) next = MatMul(h, w) each = Tanh(next) }>
    (three, "", x) }""",
    """g (float[n,4] x) => (float[4] y, float[n,4] all) { first = ReduceMax<keepdims=0>(w, origin)
    y, all = Scan<num_scan_inputs=1, body = b (float[4] h, float[4] row) => (float[4] next, float[4] each)
    { next = Add(h, row) each = Relu(next) }>(first, x) }""",
    """g (float[n,4] x) => (float[n,4] y) { h = l.Layer<slope=0.2>(x, w) y = l.Layer<slope=0.1>(h, w) }
    <domain: "l", opset_import: ["": 21]> Layer <slope> (a, b) => (c)
    { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }""",
    """g (float[n,4] x) => (float[?,4] y) { rows = SplitToSequence(x) more = SequenceInsert(rows, w)
    y = ConcatFromSequence<axis=0>(more) }""",
    """g (float[n,4] x) => (float[?,4] y) { h = Greater(x, zero) at = NonZero(h) rows = Gather(at, origin)
    flat = Squeeze(rows, origin) y = Gather(w, flat) }""",
]


@functools.cache
def families():
    """Lists of (model, feed). The fuzzer draws a family first, so that the short lists get their share."""
    constants = {"w": normal(4, 4), "zero": np.float32(0), "three": 3, "origin": [0]}
    structures = [(parse(text, imports=', "l": 1', **constants), {"x": normal(2, 4)}) for text in _STRUCTURES]
    graphs = [(graph.model, graph.feed) for graph in map(RandomGraph, range(20))]
    fused = [one_node(op, inputs, **options) for op, inputs, options in (*CASES, *ROUNDED, *_FUSED)]
    fused += [grouped(3, 0, [3, 2], 3, do_rotary=1), grouped(1, 4, [5], 5, packed=True)]
    by_op = {}
    for case in node_cases():
        inputs, _ = case.data_sets[0]
        is_plain = all(isinstance(value, (np.ndarray, np.generic)) for value in inputs)
        if is_plain and len(case.model.graph.node) == 1 and sum(value.nbytes for value in inputs) <= _MAX_BYTES:
            by_op.setdefault(case.model.graph.node[0].op_type, []).append(_with_one_input(case.model, inputs))
    standard = [pair for pairs in by_op.values() for pair in pairs[:: -(-len(pairs) // 4)]]
    return [standard] * 7 + [fused, fused, structures, structures, graphs]


def _with_one_input(source, inputs):
    """The other inputs become initializers, whose values can be spoiled too."""
    model = onnx.ModelProto.FromString(source.SerializeToString())
    values = {info.name: np.asarray(value) for info, value in zip(model.graph.input, inputs)}
    for info in list(model.graph.input)[1:]:
        model.graph.initializer.append(numpy_helper.from_array(values.pop(info.name), info.name))
    del model.graph.input[1:]
    return model, values
