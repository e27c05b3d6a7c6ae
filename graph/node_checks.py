"""Verifies one node against its op's definition, so that passes and rules can rely on its form."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import onnx

from .errors import ModelError
from .ir import MAX_RANK, Constant, Graph, Node
from .schemas import Signature, signature

_CLASSES: dict[str, Any] = {
    "FLOAT": (float, int, Real),  # Python's own types first, since the abstract ones are slow to test
    "GRAPH": Graph,
    "INT": (int, Integral),
    "SPARSE_TENSOR": onnx.SparseTensorProto,
    "STRING": str,
    "TENSOR": (Constant, np.ndarray),
    "TYPE_PROTO": onnx.TypeProto,
}
_AXES = ("axis", "axes", "perm")


def check_node(node: Node, opsets: Mapping[str, int]) -> None:
    """Raises ModelError for a malformed node. An op that ONNX does not define passes."""
    if node.domain == "" and "" not in opsets:
        raise ModelError(f"{node.label} needs the default opset, which the model does not import")
    version = opsets.get(node.domain, 1)
    definition = signature(node.op, node.domain, version)
    if definition is None:
        return
    _check_operands(node, definition)
    if missing := definition.required_attributes - node.attrs.keys():
        raise ModelError(f"{node.label} lacks the attribute {min(missing)!r}")
    for name, value in node.attrs.items():
        if name not in definition.attributes:
            raise ModelError(f"{node.label} has the attribute {name!r}, unknown at opset {version}")
        check_attribute(node, name, definition.attributes[name])
        if isinstance(value, Graph):
            _check_subgraph(node, name, version)
    if node.kind == "Constant" and len(node.attrs) != 1:
        raise ModelError(f"{node.label}: expected one attribute with its value, found {len(node.attrs)}")


def check_attribute(node: Node, name: str, kind: str) -> None:
    """`kind` is ONNX's name for the type that it must have, such as "INTS"."""
    value, is_list = node.attrs[name], kind.endswith("S")
    items = value if isinstance(value, (list, tuple)) else [value]
    classes = _CLASSES.get(kind.removesuffix("S"), object)
    if is_list != (items is value) or not all(isinstance(item, classes) for item in items):
        found = type(value).__name__ if isinstance(value, (Graph, Constant)) else f"{value!r:.60}"
        raise ModelError(f"{node.label}: expected {kind.lower()} for the attribute {name!r}, found {found}")
    if name in _AXES and kind.startswith("INT") and any(abs(axis) > MAX_RANK for axis in items):
        raise ModelError(f"{node.label} has {name}={value!r:.60}, but no tensor has more than {MAX_RANK} axes")


def _check_operands(node: Node, definition: Signature) -> None:
    for side, found, allowed in (
        ("inputs", len(node.inputs), definition.input_counts),
        ("outputs", len(node.outputs), definition.output_counts),
    ):
        if found not in allowed:
            least, most = allowed[0], allowed[-1]
            expected = least if least == most else f"at least {least}" if found < least else f"at most {most}"
            raise ModelError(f"{node.label}: expected {expected} {side}, found {found}")
    for position, tensor in enumerate(node.inputs):
        formal = min(position, len(definition.required_inputs) - 1)
        # Exporters left out Resize's unused operands before its definition allowed that.
        if not tensor.name and definition.required_inputs[formal] and not (node.kind == "Resize" and position):
            raise ModelError(f"{node.label} lacks input {position}, {definition.schema.inputs[formal].name!r}")


def _check_subgraph(node: Node, name: str, version: int) -> None:
    inputs, outputs, graph = len(node.inputs), len(node.outputs), node.attrs[name]
    expected = {
        "If": (0, outputs),
        "Loop": (inputs, outputs + 1),
        "Scan": (inputs - (version < 9), outputs),
        "SequenceMap": (inputs, outputs),
    }.get(node.kind)
    # An initializer may also be listed as an input, after those that the node supplies.
    fewest = sum(not isinstance(tensor, Constant) for tensor in graph.inputs)
    if expected and not (fewest <= expected[0] <= len(graph.inputs) and expected[1] == len(graph.outputs)):
        raise ModelError(
            f"{node.label}: expected its {name} to have {expected[0]} inputs and {expected[1]} outputs, "
            f"found {len(graph.inputs)} and {len(graph.outputs)}"
        )
