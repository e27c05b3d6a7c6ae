"""The table of upgrades, and the sweep that applies them."""

from collections.abc import Callable, Sequence

import onnx

from ...builder import Builder
from ...edit import rewrite
from ...errors import UnsupportedError, blaming
from ...ir import Model, Node, Tensor, Variable
from ...schemas import MIN_OPSET

Replacement = Tensor | Sequence[Tensor | None] | None
# Changes a node in place, or returns the tensors that replace its outputs. New nodes have today's form.
Upgrade = Callable[[Builder, Node], Replacement]

_UPGRADES: dict[str, list[tuple[int, Upgrade]]] = {}


def upgrade_opset(model: Model) -> None:
    version = model.opsets.get("", MIN_OPSET)
    if version > onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model uses opset {version}, and onnx {onnx.__version__} ends at {onnx.defs.onnx_opset_version()}"
        )
    model.opsets[""] = max(version, MIN_OPSET)
    model.header.ir_version = max(model.header.ir_version, 10)
    if version >= MIN_OPSET:
        return
    old_nodes = {node for node in model.graph.all_nodes() if not node.domain}

    def upgrade(b: Builder, node: Node) -> Replacement:
        if node not in old_nodes:
            return None
        node.attrs.pop("consumed_inputs", None)  # a hint about memory, up to opset 5
        for changed_in, step in sorted(_UPGRADES.get(node.kind, ()), key=lambda entry: entry[0]):
            with blaming(f"{node.label} is not valid at opset {version}"):
                if version < changed_in and (results := step(b, node)) is not None:
                    return results
        return None

    rewrite(model, upgrade)


def changed(version: int, *ops: str) -> Callable[[Upgrade], Upgrade]:
    """Registers what `ops` need in a model older than `version`. An op's steps run in the order of their versions."""

    def register(step: Upgrade) -> Upgrade:
        for op in ops:
            _UPGRADES.setdefault(op, []).append((version, step))
        return step

    return register


def has_upgrade(op: str, version: int = 1) -> bool:
    """Whether `op`, as written for `version`, differs from today's."""
    return any(version < changed_in for changed_in, _ in _UPGRADES.get(op, ()))


def set_operands(node: Node, first: int, operands: Sequence[Tensor | None]) -> None:
    """Replaces the inputs from position `first` on."""
    node.inputs = list(node.inputs)[:first]
    for position, tensor in enumerate(operands, first):
        if tensor is not None:
            node.inputs.extend([Variable("") for _ in range(position - len(node.inputs))] + [tensor])
