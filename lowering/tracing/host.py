"""The nodes that XLA cannot express: strings, encoded images and dictionaries. They run through `onnx.reference`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx

from ...graph import Model, Node, Tensor, infer_types
from ...graph.errors import UnsupportedError
from ...graph.io.writer import Writer
from ...graph.schemas import signature
from ..registry import RULES
from .interpreter import refusal

_ML = "ai.onnx.ml."
# Besides these, which give way to a rule for their numeric form, any node that reads or writes strings.
HOST_OPS = {"ImageDecoder", "TfIdfVectorizer"} | {
    _ML + op for op in ("CastMap", "CategoryMapper", "DictVectorizer", "LabelEncoder", "ZipMap")
}


def host_nodes(model: Model) -> list[Node]:
    """The nodes that run on the host, in subgraphs too. Types are inferred first if the model may hold strings."""
    graphs = list(model.graph.walk())
    nodes = [node for graph in graphs for node in graph.nodes]
    if not any(map(_may_make_objects, nodes)) and not any(_is_object(t) for g in graphs for t in g.defined()):
        return []
    infer_types(model)
    objects = {tensor for graph in graphs for tensor in graph.defined() if _is_object(tensor)}
    found: dict[Node, None] = {}
    while True:  # a sequence of strings has no dtype, so it is recognised by where it comes from
        count = len(found)
        for node in nodes:
            is_standard = signature(node.op, node.domain, model.opsets.get(node.domain, 1)) is not None
            has_objects = not objects.isdisjoint((*node.reads(), *node.outputs))
            if is_standard and (has_objects or (node.kind in HOST_OPS and node.kind not in RULES)):
                found[node] = None
                formals = [tensor for graph in node.graphs for tensor in graph.inputs]
                objects.update(t for t in (*node.outputs, *formals) if t.name and t.dtype is None)
            elif any(inner in found for graph in node.graphs for inner in graph.nodes):
                found[node] = None
        if len(found) == count:
            return [node for node in nodes if node in found]


def _may_make_objects(node: Node) -> bool:
    if node.kind == "Constant":
        return any("string" in name or _is_string(value) for name, value in node.attrs.items())
    is_cast = node.kind == "Cast" and node.attrs.get("to") == onnx.TensorProto.STRING
    return is_cast or node.kind in HOST_OPS or node.kind.startswith(_ML)


def _is_string(attribute: Any) -> bool:
    return isinstance(attribute, Tensor) and _is_object(attribute)


def _is_object(tensor: Tensor) -> bool:
    if tensor.dtype is not None:
        return tensor.dtype.kind == "O"
    return tensor.proto is not None and _holds_objects(tensor.proto.type)


def _holds_objects(declared: onnx.TypeProto) -> bool:
    form = declared.WhichOneof("value")
    if form in ("sequence_type", "optional_type"):
        return _holds_objects(getattr(declared, form).elem_type)
    return form == "map_type" or declared.tensor_type.elem_type == onnx.TensorProto.STRING


def host_function(node: Node, opsets: Mapping[str, int]) -> Callable[[Sequence[Any]], list[Any]]:
    """The node as a function from its operands to its outputs."""
    own = _OWN.get(node.kind)
    compute = functools.partial(own, **node.attrs) if own else _reference(node, opsets)

    def run(operands: Sequence[Any]) -> list[Any]:
        try:
            results = compute(*map(_plain, operands))
            return [_plain(result, tensor.dtype) for result, tensor in zip(results, node.outputs)]
        except ImportError as error:
            raise UnsupportedError(f"{node.label} needs a package that is not installed: {error}") from error
        except (IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise refusal(node, operands, error) from error

    return run


def _reference(node: Node, opsets: Mapping[str, int]) -> Callable[..., Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator  # it takes a second to import

    proto = onnx.NodeProto()
    Writer().node(node, proto)
    graph = onnx.GraphProto(node=[proto])
    graph.input.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(proto.input) if name)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
    try:
        evaluator = ReferenceEvaluator(graph, dict(opsets))
    except NotImplementedError as error:
        raise UnsupportedError(f"{node.label} cannot run on the host: {error}") from None

    def compute(*operands: Any) -> list[Any]:
        feed = {name: value for name, value in zip(proto.input, operands) if name}
        results = dict(zip(evaluator.output_names, evaluator.run(None, feed)))
        return [results.get(name) for name in proto.output]

    return compute


def _plain(value: Any, dtype: np.dtype | None = None) -> Any:
    """Arrays as NumPy's, with strings as objects."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, (jax.Array, np.ndarray, np.generic, str)):
        return value
    array = np.asarray(value, dtype)
    return array.astype(object) if array.dtype.kind in "UT" else array


def _zip_map(x: np.ndarray, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> list[Any]:
    labels = classlabels_strings or classlabels_int64s
    return [[dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]]


def _category_mapper(
    x: np.ndarray, cats_int64s: Any, cats_strings: Any, default_int64: int = -1, default_string: str = "_Unused"
) -> list[Any]:
    if x.dtype == object:
        table, default, dtype = dict(zip(cats_strings, cats_int64s)), default_int64, np.int64
    else:
        table, default, dtype = dict(zip(cats_int64s, cats_strings)), default_string, object  # type: ignore[assignment]
    return [np.array([table.get(key, default) for key in x.ravel().tolist()], dtype).reshape(x.shape)]


def _cast_map(x: dict[int, Any], cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> list[Any]:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    dtype = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": np.str_}[cast_to]
    return [np.array([[x.get(key, 0) for key in keys]], object).astype(dtype)]


def _dict_vectorizer(x: dict[Any, Any], int64_vocabulary: Any = None, string_vocabulary: Any = None) -> list[Any]:
    zero = "" if any(isinstance(value, str) for value in x.values()) else 0
    return [np.array([[x.get(key, zero) for key in string_vocabulary or int64_vocabulary]])]


# Those that onnx.reference lacks, or gives another shape than onnxruntime does.
_OWN: dict[str, Callable[..., list[Any]]] = {
    _ML + "CastMap": _cast_map,
    _ML + "CategoryMapper": _category_mapper,
    _ML + "DictVectorizer": _dict_vectorizer,
    _ML + "ZipMap": _zip_map,
}
