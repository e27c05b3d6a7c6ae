"""What an exporter's constant folding did to a parameter, as far as the file tells."""

import enum
import functools

from ..ir import Constant, Model, Tensor
from . import tables
from .module_paths import reads
from .torch_record import TorchRecord, argument, function_of, is_recurrent_weight

# Functions of one parameter that can be undone, and the op that each is.
INVERTIBLE = {"exp": "Exp", "sigmoid": "Sigmoid", "softplus": "Softplus", "tanh": "Tanh"}

_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_REPEATS = {"expand", "repeat", "repeat_interleave", "tile"}
_SUMS = {"add", "rsub", "sub"}
_PARTS = {"chunk", "getitem", "narrow", "select", "slice", "split", "split_with_sizes", "unbind"}
_MOVES = _PARTS | {"alias", "cat", "clone", "flatten", "flip", "neg", "permute", "reshape", "roll", "squeeze", "stack"}
_MOVES |= {"_to_copy", "_unsafe_view", "contiguous", "t", "to", "transpose", "type_as", "unsqueeze", "val", "view"}
# Those that leave no node behind, and those that may lead from a parameter to an operand.
NO_OPS = {"_to_copy", "alias", "clone", "contiguous", "detach", "expand", "slice", "to", "type_as", "view"}
FOLDABLE = _MOVES | _SUMS | _REPEATS | _LOOKUPS | INVERTIBLE.keys()
CREATIONS = {"arange", "full", "ones", "scalar_tensor_default", "zeros"}
CREATIONS |= {
    f"{prefix}{name}{suffix}" for name in ("full", "ones", "zeros") for prefix, suffix in (("new_", ""), ("", "_like"))
}


class Fold(enum.Enum):
    MOVED = "rearranged, or shifted by a constant: a step changes it as it would change the parameter"
    BROADCAST = "repeated along some axes"
    LOOKED_UP = "rows of the parameter, some of them more than once"
    MAPPED = "an invertible function of the parameter"
    LOST = "anything else"


class Folds:
    def __init__(self, model: Model, record: TorchRecord) -> None:
        self._model = model
        self._record = record
        sizes = {tensor.shape[0] for tensor in model.required_inputs if tensor.shape}
        self.batch = size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else None

    @functools.cached_property
    def _computed(self) -> set[str]:
        """Values that the graph still computes. Only their shapes can have gone into a folded tensor."""
        return {tensor.name for node in self._model.graph.all_nodes() for tensor in node.outputs} | {
            tensor.name for tensor in self._model.graph.inputs
        }

    def functions(self, tensor: Tensor) -> set[str]:
        """Those that were applied on the way from the parameter, or to its indices."""
        values = [*(self._record.folded_from(tensor) or ()), *self._last(tensor)]
        others = (self._record.is_parameter, self._record.targets, self._computed)
        return {function_of(name) for name in values if not any(name in names for names in others)} - CREATIONS

    def _last(self, tensor: Tensor) -> list[str]:
        return [name for use in reads(tensor) if (name := argument(*use))] or [tensor.name] * ("." not in tensor.name)

    def has_only_the_shape(self, tensor: Tensor, value: Constant) -> bool:
        """Whether it comes from a call such as `zeros_like(parameter)`."""
        steps = set(map(function_of, [*(self._record.folded_from(tensor) or ()), *self._last(tensor)]))
        is_created = any(step.endswith("_like") or step.startswith("new_") for step in steps & CREATIONS)
        return is_created and not steps & _LOOKUPS and not is_recurrent_weight(tensor) and tables.is_uniform(value)

    def is_part(self, tensor: Tensor) -> bool:
        return bool(self.functions(tensor) & _PARTS) and not self.functions(tensor) & _LOOKUPS

    def kind(self, tensor: Tensor, value: Constant) -> Fold:
        """For a tensor that the record says was folded from parameters."""
        last = self._last(tensor)
        if all(name in self._record.targets for name in last) or is_recurrent_weight(tensor):
            return Fold.MOVED
        is_single = len(self._record.sources(tensor)) == 1
        applied = self.functions(tensor) - _MOVES
        if applied & _LOOKUPS:  # the arithmetic among them made the indices, unless it came last
            is_plain = {function_of(name) for name in last} <= _MOVES | _LOOKUPS | _REPEATS
            return Fold.LOOKED_UP if is_single and is_plain and not tables.is_uniform(value) else Fold.LOST
        if applied - _REPEATS - (_SUMS if is_single else set()):
            return Fold.MAPPED if is_single and len(applied) == 1 and applied <= INVERTIBLE.keys() else Fold.LOST
        if applied & _REPEATS:
            return Fold.BROADCAST if applied & _REPEATS == {"expand"} or tables.is_uniform(value) else Fold.LOOKED_UP
        return Fold.MOVED
