"""The list of a module's tensors that PyTorch's dynamo exporter leaves in a graph."""

import re
from typing import NamedTuple

import onnx

_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_ENTRY = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)


class Entry(NamedTuple):
    placeholder: str
    is_parameter: bool


def module_tensors(graph: onnx.GraphProto | None) -> dict[str, Entry]:
    """The tensors of the exported module, by their names in the state dict."""
    signature = next((entry.value for entry in graph.metadata_props if entry.key == _KEY), "") if graph else ""
    return {name: Entry(value, kind == "PARAMETER") for value, kind, name in _ENTRY.findall(str(signature))}
