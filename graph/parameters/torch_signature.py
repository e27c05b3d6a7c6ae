"""What PyTorch's dynamo exporter records about the tensors of a module."""

import re

import onnx

_KEY = "pkg.torch.export.ExportedProgram.graph_signature"
_ENTRY = re.compile(r"^\w+: (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']+)'", re.MULTILINE)


def module_tensors(graph: onnx.GraphProto | None) -> dict[str, bool]:
    """For each tensor of the exported module, by its name in the state dict, whether it is a parameter."""
    signature = next((entry.value for entry in graph.metadata_props if entry.key == _KEY), "") if graph else ""
    return {name: kind == "PARAMETER" for kind, name in _ENTRY.findall(str(signature))}
