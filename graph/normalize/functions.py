"""Function bodies as graphs: those of a model's local functions, and those that ONNX gives for its own ops."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import networkx as nx
import onnx

from ..builder import Builder
from ..checks import check
from ..edit import rewrite
from ..errors import ModelError, abridged
from ..io import protos
from ..io.reader import Reader
from ..io.writer import Writer
from ..ir import SUTURE_DOMAIN, Graph, Model, Node, Tensor, kind_of
from ..order import sort
from ..schemas import signature
from .rewrites import REWRITES, rewritten_body

MAX_INLINED_NODES = 100_000
# In nested subgraphs a scope is made from a name that holds the last scope, which would double it at each level.
_MAX_NAME_LENGTH = 400

# An attribute of the attention kernels in files of version 0.1.0, whose operands differ from today's.
_OLD_ATTENTION = "guarded"

FunctionKey = tuple[str, str, str]


def local_functions(model: Model) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(protos.domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def key_of(node: Node) -> FunctionKey:
    return node.domain, node.op, "" if node.proto is None else node.proto.overload


def instantiate(function: onnx.FunctionProto, attrs: Mapping[str, Any], inputs: Sequence[Tensor | None]) -> Graph:
    """The body of `function` for one call, as a graph that captures `inputs`."""
    defaults = {attribute.name: Reader().attribute(attribute, ChainMap()) for attribute in function.attribute_proto}
    body = Reader(arguments={**defaults, **attrs}).function(function, inputs)
    for graph in body.walk():
        sort(graph)
    return body


def has_standard_body(node: Node, opsets: Mapping[str, int]) -> bool:
    definition = signature(node.op, node.domain, opsets.get(node.domain, 1))
    schema: Any = definition and definition.schema
    return node.kind in REWRITES or bool(schema and (schema.has_function or schema.has_context_dependent_function))


def standard_body(node: Node, opsets: Mapping[str, int], inputs: Sequence[Tensor | None]) -> Graph | None:
    """The definition of `node` in simpler ops, reading `inputs`, whose dtypes and dims it may depend on."""
    if node.kind in REWRITES:
        return rewritten_body(node, opsets, inputs)
    version = opsets.get(node.domain, 1)
    definition = signature(node.op, node.domain, version)
    if definition is None:
        return None
    schema: Any = definition.schema
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= version]:
        proto = onnx.NodeProto()
        Writer().node(node, proto)
        types = [onnx.TypeProto() if t is None else protos.type_proto(t.dtype, t.dims) for t in inputs]
        try:
            serialized = schema.get_context_dependent_function_with_opset_version(
                max(versions), proto.SerializeToString(), [item.SerializeToString() for item in types]
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ModelError(f"{node.label} is malformed: {error}") from None
    elif versions := [v for v in schema.function_opset_versions if v <= version]:
        serialized = schema.get_function_with_opset_version(max(versions))
    else:
        return None
    if not serialized:
        return None
    function = onnx.FunctionProto.FromString(serialized)
    # A body may leave out the outputs that this node does not ask for.
    written = {name for inner in function.node for name in inner.output}
    function.output[:] = [name if name in written else function.output[0] for name in function.output]
    return instantiate(function, {**definition.defaults, **node.attrs}, inputs)


def splice(b: Builder, body: Graph) -> list[Tensor]:
    """Adds the nodes of `body` to the builder under fresh names, and returns its outputs."""
    for graph in body.walk():
        for tensor in graph.defined():
            tensor.name = b.names.fresh((b.scope + tensor.name)[-_MAX_NAME_LENGTH:])
        for node in graph.nodes:
            node.name = b.names.fresh((b.scope + (node.name or node.op))[-_MAX_NAME_LENGTH:])
            node.metadata = b.metadata | node.metadata
    b.nodes += body.nodes
    return body.outputs


def inline_functions(model: Model, keep: Callable[[str], bool] = lambda kind: True) -> None:
    """Replaces calls of local functions with their bodies. Of Suture's own kernels, those to `keep` stay."""
    functions = {
        key: function
        for key, function in local_functions(model).items()
        if key[0] != SUTURE_DOMAIN or not keep(kind_of(*key[:2])) or _OLD_ATTENTION in function.attribute
    }
    if not functions:
        return
    _check_expansion(model, functions)
    for function in functions.values():
        for entry in function.opset_import:
            model.opsets.setdefault(protos.domain_of(entry.domain), entry.version)

    def inline(b: Builder, node: Node) -> list[Tensor] | None:
        function = functions.get(key_of(node))
        return None if function is None else splice(b, instantiate(function, node.attrs, node.operands))

    rewrite(model, inline, revisit=True)
    model.functions = [f for key, f in local_functions(model).items() if key not in functions]
    used = {"", *(node.domain for node in model.graph.all_nodes()), *(f.domain for f in model.functions)}
    model.opsets = {domain: version for domain, version in model.opsets.items() if domain in used}
    check(model)  # a body's nodes are whole only now that they have the attributes of their calls


def _check_expansion(model: Model, functions: Mapping[FunctionKey, onnx.FunctionProto]) -> None:
    called = {key: [key_of(node) for node in instantiate(f, {}, []).all_nodes()] for key, f in functions.items()}
    calls: nx.DiGraph = nx.DiGraph()
    calls.add_nodes_from(called)
    calls.add_edges_from((key, callee) for key, callees in called.items() for callee in callees if callee in functions)
    if not nx.is_directed_acyclic_graph(calls):
        raise ModelError(f"local functions call themselves: {abridged(edge[0][1] for edge in nx.find_cycle(calls))}")
    sizes: dict[FunctionKey, int] = {}
    for key in reversed(list(nx.topological_sort(calls))):
        sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in called[key])
    total = sum(sizes.get(key_of(node), 0) for node in model.graph.all_nodes())
    if total > MAX_INLINED_NODES:
        raise ModelError(f"local functions expand to {total:,} nodes; the limit is {MAX_INLINED_NODES:,}")
