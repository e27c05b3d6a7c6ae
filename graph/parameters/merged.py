"""Gives each of the author's tensors its own initializer, where an exporter stored equal ones once."""

import re
from collections import defaultdict, deque
from collections.abc import Hashable

from .. import dtypes
from ..ir import Constant, Model, Node, Tensor
from . import tables
from .fixed_constants import NORMS, RECURRENT, layer_weight
from .folds import CREATIONS, FOLDABLE, NO_OPS
from .module_paths import DERIVED, Use, module_path, origin, path_of_use, reads, uses
from .restoring import Restoration
from .torch_record import FOLDED_FROM, LITERAL, argument, call_of, function_of
from .traced_aliases import resolve_aliases
from .twins import restore_twins

# The dynamo exporter merges no larger initializer.
MAX_MERGED_SIZE = 1024


def separate(work: Restoration) -> None:
    resolve_aliases(work)
    if work.record.is_parameter:
        _RecordedSplit(work).run()
        restore_twins(work)
    else:
        _split_by_layer(work)
    _split_statistics(work)


def shared_candidates(model: Model) -> list[Constant]:
    floats = (tensor for tensor in model.initializers.values() if dtypes.is_float(tensor.dtype))
    return [tensor for tensor in floats if len(tensor.outputs) > 1 and 0 < tensor.weight.size <= MAX_MERGED_SIZE]


class _RecordedSplit:
    """The dynamo exporter's nodes say which of the module's tensors each operand was."""

    def __init__(self, work: Restoration) -> None:
        self._work, self._record = work, work.record
        # A parameter that was folded and then merged is mentioned nowhere, but its module has the reader.
        self._untraced: dict[str, deque[str]] = defaultdict(deque)
        for name in self._record.untraced():
            self._untraced[re.sub(r"(^|\.)[^.]+(\.\d+)?$", "", name)].append(name)  # also of a ParameterList
        self._values: dict[tuple[Tensor, str], str] = {}
        self._called: dict[tuple[Tensor, str], deque[str]] = defaultdict(deque)

    def run(self) -> None:
        groups: dict[Constant, dict[str, list[Use]]] = {tensor: {} for tensor in shared_candidates(self._work.model)}
        for node in self._work.model.graph.all_nodes():
            for position, tensor in enumerate(node.inputs):
                if tensor in groups:
                    owner = self._owner(tensor, node, position, is_first=not groups[tensor])
                    groups[tensor].setdefault(owner, []).append((node, position))
        for tensor, by_owner in groups.items():
            if len(by_owner) > 1:
                by_owner.pop(self._own(tensor), None)
                for owner, group in by_owner.items():
                    self._work.redirect(group, self._copy(tensor, owner, group[0]))
        self._work.relink()

    def _own(self, tensor: Constant) -> str:
        sources = [tensor.name] if tensor.name in self._record.is_parameter else self._record.sources(tensor)
        return sources[0] if sources else LITERAL

    def _owner(self, tensor: Constant, node: Node, position: int, is_first: bool) -> str:
        """The name of the module's tensor that this operand is. `LITERAL` stands for any constant."""
        own, value = self._own(tensor), argument(node, position)
        if value is None:
            return self._guess_owner(tensor, node, position, is_first)
        if value in self._record.targets:
            return self._record.targets[value]
        if value == LITERAL or function_of(value) in CREATIONS:
            return LITERAL
        if (tensor, value) not in self._values:
            module = module_path(node) or ""
            called, untraced = self._called[tensor, module], self._untraced[module]
            is_named, function = tensor.name in self._record.is_parameter, function_of(value)
            may_be_own = function in NO_OPS if is_named else is_first
            if (may_be_own and not (is_named and untraced)) or not (own or tables.is_uniform(tensor)):
                called.append(owner := own)
            elif function not in FOLDABLE:
                owner = LITERAL if is_named or tensor.weight.size == 1 else own
            elif untraced:
                called.append(owner := untraced.popleft())
            elif called:  # the module runs again
                called.rotate(-1)
                owner = called[-1]
            else:
                owner = LITERAL if is_named else own
            self._values[tensor, value] = owner
        return self._values[tensor, value]

    def _guess_owner(self, tensor: Constant, node: Node, position: int, is_first: bool) -> str:
        """For an operand of one of the several nodes that a call became."""
        own, (function, given) = self._own(tensor), call_of(node)
        if node.kind in RECURRENT:
            is_bias = position == 3 and own and not is_first and tables.is_uniform(tensor)
            return (self._recurrent_bias(tensor, node) or own) if is_bias else own
        passed = [
            self._record.targets[name]
            for name in re.findall(r"%(\w+)", " ".join(given))
            if name in self._record.targets
        ]
        if not function or own in passed or tensor.name not in self._record.is_parameter:
            return own
        if tensor.weight.size == 1 and node.kind != function.capitalize():
            return LITERAL  # such as the half in a Gelu
        return passed[0] if len(passed) == 1 else own

    def _recurrent_bias(self, tensor: Constant, node: Node) -> str:
        """A recurrent node's bias goes with its weight, which is seldom equal to another."""
        weights = self._record.sources(node.inputs[1])
        bias = weights[0].replace("weight_ih", "bias_ih") if weights else ""
        return bias if self._record.is_parameter.get(bias) and bias not in self._record.sources(tensor) else ""

    def _copy(self, tensor: Constant, owner: str, use: Use) -> Constant:
        node, _ = use
        is_transposed = (call_of(node)[0], node.kind) == ("linear", "MatMul")
        is_as_it_was = argument(*use) in self._record.targets and not is_transposed
        name = self._work.fresh(owner if is_as_it_was else owner + DERIVED if owner else "val")
        twin = self._work.add(name, tensor.weight, f"stored once with {tensor.name}", tensor.name, owner)
        if name != owner:
            steps = [step for step in self._record.folded_from(tensor) or () if step not in self._record.is_parameter]
            twin.metadata[FOLDED_FROM] = repr([owner, *steps * bool(self._own(tensor))] if owner else [])
        return twin


def _split_by_layer(work: Restoration) -> None:
    """With no record, one repeated value that is the bias of different layers is several biases."""
    if not (work.record.is_torch or work.model.header.producer_name == "tf2onnx") or work.touched:
        return
    for tensor in shared_candidates(work.model):
        groups: dict[Hashable, list[Use]] = defaultdict(list)
        for node, position in reads(tensor):
            groups[_layer_of(work, node, position)].append((node, position))
        if len(groups) < 2 or None in groups or not tensor.shape or not tables.is_uniform(tensor):
            continue
        own = next((key for key, group in groups.items() if path_of_use(*group[0]) == tensor.name), next(iter(groups)))
        for group in (group for key, group in groups.items() if key != own):
            name = work.fresh(path_of_use(*group[0]) or tensor.name)
            work.redirect(group, work.add(name, tensor.weight, f"stored once with {tensor.name}", tensor.name))
    work.relink()


def _layer_of(work: Restoration, node: Node, position: int) -> Hashable:
    """What tells the layer that has this operand from others, or None if it is no layer's."""
    if (weight := layer_weight(node)) is not None and weight is not node.inputs[position]:
        return origin(weight), module_path(node) if node.metadata else None
    is_affine = node.kind in NORMS or node.inputs[position].name.endswith((".weight", ".bias", ".gamma"))
    return (work.modules.of(node), position if node.kind in NORMS else 0) if is_affine and module_path(node) else None


def _split_statistics(work: Restoration) -> None:
    """A running statistic belongs to one layer, which is told apart by its scale."""
    groups: dict[Constant, dict[Hashable, list[Use]]] = defaultdict(lambda: defaultdict(list))
    for node in work.model.graph.nodes:
        for position, tensor in enumerate(node.inputs[3:5], 3) if node.kind == "BatchNormalization" else ():
            if isinstance(tensor, Constant):
                scale = node.inputs[1]
                layer = scale if isinstance(scale, Constant) else work.modules.of(node) or scale
                groups[tensor][layer, position].append((node, position))
    for tensor, layers in groups.items():
        is_only_statistic = sum(map(len, layers.values())) == len(uses(tensor))
        for group in list(layers.values())[is_only_statistic:]:
            name = work.fresh(path_of_use(*group[0]) or tensor.name)
            work.redirect(group, work.add(name, tensor.weight, f"stored once with {tensor.name}", tensor.name))
    work.relink()
