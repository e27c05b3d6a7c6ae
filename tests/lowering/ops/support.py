"""Models of one node, and their comparison with onnxruntime."""

import functools
import warnings

import numpy as np
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import suture
from tests.support import assert_same_outputs, run_onnxruntime


class Fixed:
    """An operand that is an initializer. A list stands for a fixed int64 operand too."""

    def __init__(self, value, dtype=np.float32):
        self.value = np.asarray(value, dtype)


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow on purpose
        return collect_testcases()


def describe(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def model_of(nodes, feed, outputs, initializers, opset=21):
    graph = helper.make_graph(
        nodes,
        "test",
        [describe(name, value) for name, value in feed.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in initializers.items()],
    )
    opsets = {"": opset} | {node.domain: 4 for node in nodes if node.domain}
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()])


def one_node(op, *operands, opset=21, outputs=1, **attrs):
    """A model and its feed. Arrays are fed, and attributes that are None are left out."""
    operands = [Fixed(value, np.int64) if isinstance(value, list) else value for value in operands]
    named = {f"x{position}": value for position, value in enumerate(operands)}
    fixed = {name: value.value for name, value in named.items() if isinstance(value, Fixed)}
    feed = {name: np.asarray(value) for name, value in named.items() if value is not None and name not in fixed}
    results = [f"y{position}" for position in range(outputs)]
    node = helper.make_node(op, ["" if value is None else name for name, value in named.items()], results, **attrs)
    return model_of([node], feed, results, fixed, opset), feed


def run(op, *operands, **options):
    model, feed = one_node(op, *operands, **options)
    results = suture.compile(model).run(None, feed)
    return results if len(results) > 1 else results[0]


def check(op, *operands, tolerance=1e-5, **options):
    """Asserts that the node gives onnxruntime's values, shapes and dtypes."""
    model, feed = one_node(op, *operands, **options)
    assert_same_outputs(suture.compile(model)(feed), run_onnxruntime(model, feed), tolerance, tolerance)


def integers(*shape, low=-9, high=10, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def row(op, *operands, **options):
    """A row of a table of cases, for `pytest.mark.parametrize("op, operands, options", ...)`."""
    return op, operands, options
