"""Separates parameters that an exporter stored once because their values were equal."""

import re
from collections import defaultdict
from dataclasses import dataclass

from ...graph import Builder, Constant, Model, Node, Tensor, dtypes, rewrite
from ...graph.edit import relink
from ...graph.parameters.module_paths import Use, module_path, path_of_use
from ...graph.parameters.selection import parameters
from ..pipeline.base import Pass

# The dynamo exporter merges no larger initializer.
_MAX_MERGED_SIZE = 1024


@dataclass
class Untie(Pass):
    """Gives each layer its own copy of a weight that PyTorch's exporters merged with an equal one.

    Fresh biases are all zeros and fresh scales all ones, so a new model's export has one of each for every width.
    Weights that the network itself shares stay shared. No bytes are copied.
    """

    not_after = {"gradient": "the merged weights would already have one gradient"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        if model.header.producer_name == "pytorch":
            _replace_aliases(model)
            _split_by_module(model)
        _split_statistics(model)


def _add_copy(model: Model, tensor: Constant, name: str) -> Constant:
    model.graph.initializers.append(twin := Constant(name, tensor.weight))
    return twin


def _replace_aliases(model: Model) -> None:
    """TorchScript leaves an Identity node, whose output has the lost weight's name."""

    def replace(b: Builder, node: Node) -> Tensor | None:
        if not (node.kind == "Identity" and re.fullmatch(r"Identity_\d+", node.name)):
            return None
        (source,), (alias,) = node.inputs, node.outputs
        is_weight = isinstance(source, Constant) and dtypes.is_float(source.dtype) and alias.outputs
        return _add_copy(model, source, alias.name) if is_weight and alias not in model.graph.outputs else None

    rewrite(model, replace)


def _split_by_module(model: Model) -> None:
    """Dynamo leaves no trace, but a tensor of one repeated value that several modules read is no tied weight."""
    names = Builder(model).names
    for tensor in parameters(model):
        groups: dict[str | None, list[Use]] = defaultdict(list)
        for node in dict.fromkeys(tensor.outputs):
            for position in (k for k, operand in enumerate(node.inputs) if operand is tensor):
                groups[path_of_use(node, position)].append((node, position))
        is_dynamo = all(node.metadata and module_path(node) for node in tensor.outputs)
        if len(groups) < 2 or not is_dynamo or not 0 < tensor.weight.size <= _MAX_MERGED_SIZE:
            continue
        if (tensor.values == tensor.values.flat[0]).all():
            del groups[tensor.name if tensor.name in groups else next(iter(groups))]
            for path, group in groups.items():
                twin = _add_copy(model, tensor, names.fresh(str(path)))
                for node, position in group:
                    node.inputs[position] = twin
    relink(model)


def _split_statistics(model: Model) -> None:
    """A running statistic belongs to one layer, which is told apart by its scale."""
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
