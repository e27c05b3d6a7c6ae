"""Finds the parameters that a file stores twice, and makes each one tensor again."""

import functools
from collections import defaultdict
from collections.abc import Hashable

from .. import dtypes
from ..ir import Constant, Model, Tensor
from ..weights.equality import DistinctWeights, are_equal
from ..weights.handles import TransposedWeight, Weight
from . import tables
from .module_paths import Modules, module_path, reads
from .restoring import Restoration
from .torch_record import TorchRecord

# A copy, with the tensor that it copies and whether it is transposed.
Copies = dict[Constant, tuple[Constant, bool]]


def tie(work: Restoration) -> None:
    b = work.builder()
    replacements: dict[Tensor, Tensor] = {}
    for copy, (original, is_transposed) in find_copies(work.model, work.record).items():
        if work.may_replace(copy):
            replacements[copy] = result = b.Transpose(original, perm=[1, 0]) if is_transposed else original
            if is_transposed:
                result.name, result.shape = copy.name, copy.shape
            work.note(original, f"tied to its copy {copy.name}", copy.name)
    work.replace(replacements, b.nodes)


def find_copies(model: Model, record: TorchRecord) -> Copies:
    """An exporter folds a Linear layer's transpose for each call, and so for an output layer tied to an embedding."""
    copies: Copies = {}
    for first, *others in repeated_calls(model):
        copies |= {other: (first, False) for other in others if are_equal(first.weight, other.weight)}
    for group in lookalikes(model, record):
        distinct = DistinctWeights()
        owners: dict[Weight, Constant] = {}
        for tensor in (tensor for tensor in group if tensor not in copies):
            is_recorded, is_derived = bool(record.sources(tensor)), _is_derived(record, tensor)
            if is_recorded and (equal := distinct.find(tensor.weight)):
                copies[tensor] = owners[equal], False
            elif is_derived and len(tensor.shape) == 2 and (mirrored := _find_mirrored(distinct, tensor, is_recorded)):
                copies[tensor] = owners[mirrored], True
            elif is_recorded or not is_derived:
                owners.setdefault(distinct.add(tensor.weight), tensor)
    return {copy: _root(copies, *original) for copy, original in copies.items()}


def _root(copies: Copies, tensor: Constant, is_transposed: bool) -> tuple[Constant, bool]:
    original, is_mirrored = copies.get(tensor, (tensor, False))
    return original, is_transposed != is_mirrored


def repeated_calls(model: Model) -> list[list[Constant]]:
    """The weights that TorchScript folded for each call of one module. It does not merge those that are inputs too."""
    inputs = [t for t in model.graph.inputs if isinstance(t, Constant) and t.name.startswith("onnx::") and t.outputs]
    modules = Modules(model) if inputs else None
    groups: dict[Hashable, list[Constant]] = defaultdict(list)
    for tensor in inputs:
        node, position = reads(tensor)[0]
        if modules and module_path(node):
            groups[modules.of(node), node.name.rpartition("/")[2], position].append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def lookalikes(model: Model, record: TorchRecord) -> list[list[Constant]]:
    """Groups of tensors of which the later ones may be copies of the earlier. No weight is read."""
    groups: dict[Hashable, list[Constant]] = defaultdict(list)
    for tensor in model.graph.initializers:
        if not dtypes.is_float(tensor.dtype) or not tensor.outputs or not tensor.weight.size:
            continue
        if sources := record.sources(tensor):
            groups[tuple(sources)].append(tensor)
        elif len(tensor.shape) == 2:
            is_copy = _is_derived(record, tensor)
            if is_copy or record.is_named(tensor) or any(node.kind == "Gather" for node in tensor.outputs):
                groups[tensor.dtype, tuple(tensor.shape[:: -1 if is_copy else 1])].append(tensor)
    is_derived = functools.partial(_is_derived, record)
    found = [sorted(group, key=is_derived) for group in groups.values() if len(group) > 1]
    return [g for g in found if is_derived(g[-1]) and (record.sources(g[0]) or not is_derived(g[0]))]


def _is_derived(record: TorchRecord, tensor: Constant) -> bool:
    """Whether an exporter may have computed it from another tensor."""
    is_multiplied = all(node.kind == "MatMul" for node in tensor.outputs)
    return not record.is_named(tensor) and (is_multiplied or bool(record.sources(tensor)))


def _find_mirrored(distinct: DistinctWeights, tensor: Constant, is_recorded: bool) -> Weight | None:
    mirrored = distinct.find(TransposedWeight(tensor.weight))
    if mirrored is None or is_recorded:
        return mirrored
    # Zeros, or two identity matrices, are equal by how they were initialized.
    return None if tables.is_uniform(tensor) or are_equal(tensor.weight, mirrored) else mirrored
