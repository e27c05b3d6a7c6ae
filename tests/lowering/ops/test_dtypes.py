"""Every op runs in every numeric type that its schema allows, and agrees with its own float32 result."""

import numpy as np
import onnx
import pytest

from suture import backend
from suture.graph import dtypes
from suture.graph.errors import UnsupportedError
from suture.graph.schemas import is_random, signature
from suture.lowering.compat import HAS_FLOAT6
from tests.lowering.ops.support import node_cases

pytestmark = pytest.mark.slow

# Their results hang on the type, or they are not about the elements of one tensor.
OTHER_KINDS = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "If", "Loop", "QuantizeLinear", "Scan"}


def definition_of(node):
    return signature(node.op_type, "", onnx.defs.onnx_opset_version())


def float32_cases():
    """The smallest case of each op that takes float32."""
    found = {}
    for case in node_cases():
        (node, *others), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if others or node.domain or node.op_type in OTHER_KINDS or is_random(node.op_type) or "expanded" in case.name:
            continue
        is_plain = inputs and all(isinstance(value, (np.ndarray, np.generic)) for value in (*inputs, *outputs))
        is_current = case.model.opset_import[0].version >= definition_of(node).schema.since_version
        if is_plain and is_current and inputs[0].dtype == np.float32 and inputs[0].size > 1:
            found.setdefault(node.op_type, []).append((sum(value.size for value in inputs), case.name, node, inputs))
    return [pytest.param(*min(cases)[2:], id=op) for op, cases in found.items()]


@pytest.mark.parametrize("node, inputs", float32_cases())
def test_all_types(node, inputs):
    definition = definition_of(node)
    formal = definition.input_type(0)
    tied = [definition.input_type(position) == formal for position, name in enumerate(node.input) if name]
    # Ones and twos are exact in nearly all types.
    inputs = [np.float32(np.random.default_rng(0).integers(1, 3, x.shape)) if t else x for x, t in zip(inputs, tied)]
    expected = backend.run_node(node, inputs)
    for allowed in definition.allowed_types.get(formal, []):
        name = allowed.removeprefix("tensor(").removesuffix(")").upper()
        if "(" in name or name in ("STRING", "FLOAT"):
            continue
        dtype = dtypes.from_onnx(onnx.TensorProto.DataType.Value(name))
        typed = [x.astype(dtype) if is_tied else x for x, is_tied in zip(inputs, tied)]
        if name.startswith("FLOAT6") and not HAS_FLOAT6:
            with pytest.raises(UnsupportedError, match=r"needs jax 0\.12"):
                backend.run_node(node, typed)
            continue
        is_exact = all((x == y.astype(np.complex64)).all() for x, y in zip(inputs, typed))
        held = [x.real.astype(y.dtype) for x, y in zip(typed, inputs)]
        results = expected if is_exact else backend.run_node(node, held)  # Unique's shape depends on the values
        outputs = [position for position, output in enumerate(node.output) if output]
        for position, found, wanted in zip(outputs, backend.run_node(node, typed), results, strict=True):
            if definition.output_type(position) == formal:
                assert found.dtype == dtype, name
            assert found.shape == wanted.shape, name
            with np.errstate(all="ignore"):
                rounded = wanted.astype(found.dtype).astype(np.complex64)
            if is_exact and ("FLOAT" in name or name == "DOUBLE" or (rounded == wanted).all()):
                np.testing.assert_allclose(found.astype(np.complex64), rounded, 0.05, 0.05, err_msg=name)
