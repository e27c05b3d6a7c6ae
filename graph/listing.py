"""A model as text, one line for each thing, so that a diff shows what a pass did."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .ir import Constant, Graph, Model, Node, Tensor, Variable
from .normalize.functions import instantiate
from .weights.handles import Weight
from .weights.layout import Layout, Place, Plan

_MAX_SHOWN_SIZE = 8
_PLAIN_NAME = re.compile(r"[\w./:@#$+-]+")


def listing(model: Model) -> str:
    lines = [f"opset {quoted(domain or 'ai.onnx')} {version}" for domain, version in model.opsets.items()]
    plan = Plan(model.layout or Layout())
    if model.layout:
        plan.add(model)
        sizes = [max(shard) + shard[max(shard)].nbytes for shard in plan.shards]
        lines += [f"data file {index}: {size} bytes" for index, size in enumerate(sizes)]
    lines += _graph(model.graph, plan.places)
    for function in model.functions:
        lines.append(f"function {quoted(function.domain)}.{quoted(function.name)}({_names(function.input)})")
        lines += _indented(_graph(instantiate(function, {}, [Variable(name) for name in function.input]), {}))
    return "\n".join(lines) + "\n"


def type_text(tensor: Tensor) -> str:
    """Such as `float32[batch, 3]`."""
    if tensor.dtype is None:
        kind = tensor.proto and tensor.proto.type.WhichOneof("value")
        return kind.removesuffix("_type") if kind else "?"
    if tensor.shape is None:
        return f"{tensor.dtype}[...]"
    return f"{tensor.dtype}[{', '.join('?' if size is None else quoted(str(size)) for size in tensor.shape)}]"


def quoted(name: str) -> str:
    """`name`, in quotes if it holds anything that could pass for the listing's own syntax."""
    return name if _PLAIN_NAME.fullmatch(name) else json.dumps(name)


def _graph(graph: Graph, places: Mapping[Weight, Place]) -> Iterator[str]:
    yield from (f"input {quoted(tensor.name)}: {type_text(tensor)}" for tensor in graph.inputs)
    for tensor in graph.initializers:
        yield f"initializer {quoted(tensor.name)}: {_constant(tensor, places)}{_notes(tensor.metadata)}"
    for node in graph.nodes:
        yield from _node(node, places)
    yield from (f"output {quoted(tensor.name)}: {type_text(tensor)}" for tensor in graph.outputs)


def _node(node: Node, places: Mapping[Weight, Place]) -> Iterator[str]:
    arguments = [quoted(tensor.name) for tensor in node.inputs]
    arguments += [f"{quoted(k)}={_attribute(v, places)}" for k, v in node.attrs.items() if not isinstance(v, Graph)]
    outputs = _names(tensor.name for tensor in node.outputs)
    op = f"{node.domain}.{node.op}" if node.domain else node.op
    yield f"{outputs} = {quoted(op)}({', '.join(arguments)}){_notes(node.metadata)}"
    for name, value in node.attrs.items():
        if isinstance(value, Graph):
            yield from _indented([f"{quoted(name)}:", *_indented(_graph(value, places))])


def _attribute(value: Any, places: Mapping[Weight, Place]) -> str:
    return _constant(value, places) if isinstance(value, Constant) else repr(value).replace("\n", " ")


def _constant(tensor: Constant, places: Mapping[Weight, Place]) -> str:
    text = type_text(tensor)
    if tensor.weight.size <= _MAX_SHOWN_SIZE and tensor.weight.has_values:
        text += f" {tensor.values.tolist()}"
    if place := places.get(tensor.weight):
        text += f" in data file {place.shard} at {place.offset}"
    return text


def _notes(metadata: Mapping[str, str]) -> str:
    """Suture's own annotations. Exporters' are left out: they hold whole stack traces."""
    notes = [
        f"{quoted(key.removeprefix('suture.'))}={quoted(value)}"
        for key, value in metadata.items()
        if key.startswith("suture.")
    ]
    return f"  # {' '.join(notes)}" if notes else ""


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(quoted, names))


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)
