"""One fused node as a model, and the check that each of them must pass."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import suture
from suture import passes
from tests.support import assert_same_outputs, run_onnxruntime


def codes(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def one_node(op, inputs, outputs=1, domain="com.microsoft", version=17, stored=(), **attrs):
    """The model and its feed. Only the inputs' ranks are declared; those at the positions `stored` are initializers."""
    names = ["" if value is None else f"in{k}" for k, value in enumerate(inputs)]
    results = [f"out{k}" for k in range(outputs)] if isinstance(outputs, int) else outputs
    values = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    initializers = [numpy_helper.from_array(values.pop(names[k]), names[k]) for k in stored if names[k]]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in values.items()
    ]
    node = helper.make_node(op, names, results, "fused", domain=domain, **attrs)
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=n) for n in results if n], initializers)
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), values


def assert_matches(model, feed, expected=None, atol=2e-5):
    """Suture gives onnxruntime's outputs, and so does onnxruntime on the rewritten graph, which is all standard."""
    expected = expected or run_onnxruntime(model, feed)
    rewritten = passes.Pipeline([passes.Simplify()]).run(model)
    assert {node.domain for node in rewritten.graph.all_nodes()} == {""}
    assert_same_outputs(run_onnxruntime(rewritten, feed), expected, rtol=1e-5, atol=atol)
    assert_same_outputs(suture.compile(model)(feed), expected, rtol=1e-5, atol=atol)
