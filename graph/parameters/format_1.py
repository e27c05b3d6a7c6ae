"""The files of release 0.1.0, whose runs trained other tensors in another graph.

That release separated fewer of the weights that an exporter had merged, joined none, and gave copies other names. Its
checkpoints list every initializer and hold a checksum of the graph, which is rebuilt here as it was then.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from .. import dtypes
from ..builder import Builder
from ..edit import relink, rewrite
from ..ir import Constant, Model, Node, Tensor
from . import tables
from .fixed_constants import ARITHMETIC, layer_weight
from .merged import MAX_MERGED_SIZE
from .module_paths import Use, module_path, path_of_use, reads, uses
from .roles import PARAMETER, STATISTIC, find_roles
from .traced_aliases import is_exporters_alias


@dataclass(frozen=True)
class Format1:
    """The names of the weights that a run trained, and of those that it left alone."""

    trained: Collection[str]
    frozen: Collection[str] = ()

    def rebuild(self, model: Model) -> None:
        """Separates the weights that the run had separated."""
        if model.header.producer_name == "pytorch":
            _replace_aliases(model)
            _split_by_module(model, {*self.trained, *self.frozen})
        _split_statistics(model)

    def candidates(self, model: Model) -> list[Constant]:
        """What patterns could select: all that the run trained, and the layers' weights, which it could have."""
        roles = {tensor: finding.role for tensor, finding in find_roles(model).items()}
        return [
            tensor
            for name, tensor in model.initializers.items()
            if roles.get(tensor, STATISTIC) != STATISTIC
            if name in self.trained or (roles[tensor] == PARAMETER and _is_layer_weight(tensor))
        ]


def _is_layer_weight(tensor: Constant) -> bool:
    if len(tensor.shape) == 1:
        return tensor.name.endswith(("weight", "bias")) and any(node.kind != "Pow" for node, _ in uses(tensor))
    is_product = any(node.kind in ("Conv", "Gemm", "MatMul") for node, _ in uses(tensor))
    return is_product and max(tensor.shape, default=1) < tensor.weight.size


def _add_copy(model: Model, tensor: Constant, name: str) -> Constant:
    model.graph.initializers.append(twin := Constant(name, tensor.weight))
    return twin


def _replace_aliases(model: Model) -> None:
    def replace(b: Builder, node: Node) -> Tensor | None:
        is_read = is_exporters_alias(node) and node.outputs[0].outputs and node.outputs[0] not in model.graph.outputs
        return _add_copy(model, node.inputs[0], node.outputs[0].name) if is_read else None

    rewrite(model, replace)


def _split_by_module(model: Model, known: set[str]) -> None:
    names, stored = Builder(model).names, model.initializers
    added = known - stored.keys()
    stems = added | {re.sub(r"_\d+$", "", name) for name in added}
    for tensor in stored.values():
        if not dtypes.is_float(tensor.dtype) or not tensor.shape or not 0 < tensor.weight.size <= MAX_MERGED_SIZE:
            continue
        groups: dict[str | None, list[Use]] = defaultdict(list)
        for use in reads(tensor):
            groups[path_of_use(*use)].append(use)
        if len(groups) < 2 or not all(node.metadata and module_path(node) for node in tensor.outputs):
            continue
        del groups[tensor.name if tensor.name in groups else next(iter(groups))]
        is_statistic = all((node.kind, k > 2) == ("BatchNormalization", True) for node, k in reads(tensor))
        was_split = not stems.isdisjoint(groups) and not is_statistic and tables.is_uniform(tensor)
        for path, group in groups.items() if was_split and (tensor.weight.size > 1 or _is_learned(tensor)) else ():
            twin = _add_copy(model, tensor, names.fresh(str(path)))
            for node, position in group:
                node.inputs[position] = twin
    relink(model)


def _is_learned(single: Constant) -> bool:
    """One element was a parameter only in a layer."""
    is_arithmetic = all(
        node.kind in ARITHMETIC and not (node.kind == "Add" and layer_weight(node)) for node, _ in uses(single)
    )
    return not is_arithmetic or (len(single.shape) == 1 and single.name.endswith(("weight", "bias", "gamma", "beta")))


def _split_statistics(model: Model) -> None:
    names = Builder(model).names
    copies: dict[tuple[Tensor, Tensor, int], Constant] = {}
    for node in model.graph.nodes:
        for position in (3, 4) if node.kind == "BatchNormalization" else ():
            tensor, scale = node.inputs[position], node.inputs[1]
            if not isinstance(tensor, Constant):
                continue
            is_own = all(
                reader.kind == node.kind and reader.inputs[1] is scale and list(reader.inputs).count(tensor) == 1
                for reader in tensor.outputs
            )
            if not is_own:
                if (key := (tensor, scale, position)) not in copies:
                    copies[key] = _add_copy(model, tensor, names.fresh(path_of_use(node, position) or tensor.name))
                node.inputs[position] = copies[key]
    relink(model)
