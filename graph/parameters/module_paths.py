"""Where in the original network a node or weight came from. Exporters rename weights, but leave this on the nodes."""

import re

from ..ir import Model, Node, Tensor

_SCOPES = "pkg.torch.onnx.name_scopes"

# Ends the name of a weight that holds a parameter's values in another arrangement than the module has.
DERIVED = ".folded"

# Ops that hand their first operand on, rearranged or in another type.
_MOVES = {"Cast", "CastLike", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}

_ROLES = {
    "BatchNormalization": {2: "bias", 3: "running_mean", 4: "running_var"},
    "Add": {0: "bias", 1: "bias"},
    "com.microsoft.MatMulNBits": {2: "scales", 3: "zero_points", 5: "bias"},
} | {
    kind: {2: "bias"}
    for kind in ("Conv", "ConvTranspose", "Gemm", "GroupNormalization", "InstanceNormalization", "LayerNormalization")
}

Use = tuple[Node, int]


def uses(tensor: Tensor) -> list[Use]:
    """The nodes that compute with `tensor`, each with the operand's position, looking through casts and reshapes."""
    found: dict[Use, None] = {}
    pending = [tensor]
    for current in pending:
        for node, position in reads(current):
            if position == 0 and node.kind in _MOVES and node.outputs[0].outputs:
                pending.append(node.outputs[0])
            else:
                found[node, position] = None
    return list(found)


def reads(tensor: Tensor) -> list[Use]:
    """The nodes that have `tensor` itself as an operand, each with its position."""
    return [(node, k) for node in dict.fromkeys(tensor.outputs) for k, x in enumerate(node.inputs) if x is tensor]


def origin(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a cast or rearrangement of."""
    while tensor.producer and tensor.producer.kind in _MOVES:
        tensor = tensor.producer.inputs[0]
    return tensor


def module_path(node: Node) -> str | None:
    """The module that made `node`, such as "encoder.layer.0.attention.self.query", if the exporter recorded it."""
    if _SCOPES in node.metadata:
        scopes = re.findall(r"'([^']*)'", node.metadata[_SCOPES])
        return (scopes[-2] or None) if len(scopes) > 1 else None
    parts = [part for part in node.name.split("/")[:-1] if part]
    # TorchScript spells a member of a Sequential as "layer1/layer1.0".
    return ".".join(a for a, b in zip(parts, [*parts[1:], ""]) if not b.startswith(f"{a}.")) or None


def path_of_use(node: Node, position: int) -> str | None:
    """What PyTorch would call this operand, such as "classifier.dense.weight"."""
    module = module_path(node)
    return module and f"{module}.{_ROLES.get(node.kind, {}).get(position, 'weight')}"


def weight_path(tensor: Tensor) -> str | None:
    """The module path of a weight whose exporter gave it a name like `onnx::MatMul_1775` or `val_12`."""
    if "." in tensor.name and not tensor.name.endswith(DERIVED):
        return None
    return next(filter(None, (path_of_use(*use) for use in uses(tensor))), None)


class Modules:
    """Tells which nodes are calls of one module. TorchScript writes the second call of `fc` as `fc_1`."""

    def __init__(self, model: Model) -> None:
        self._paths = {module_path(node) for node in model.graph.all_nodes()}
        names = [*model.initializers, *(node.outputs[0].name for node in model.graph.nodes if node.op == "Identity")]
        self._owners = {name.rpartition(".")[0] for name in names}

    def of(self, node: Node) -> str:
        path = module_path(node) or ""
        first = re.sub(r"_\d+$", "", path)
        return first if _SCOPES not in node.metadata and first in self._paths and path not in self._owners else path
