"""The edits that give a model its author's tensors back, and a note of each."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ..builder import Builder
from ..edit import relink
from ..ir import Constant, Model, Node, Tensor
from ..weights.aliases import replace_everywhere
from ..weights.handles import Weight
from .module_paths import Modules, Use
from .torch_record import TorchRecord


class Restoration:
    """A model that is being changed in place. Its outputs stay the same.

    Attributes:
        kept: Names that the user gave exactly. Each stays a stored tensor of its own.
        notes: What was done to each tensor, by name.
        guesses: What the file left open about a tensor, by name.
        touched: The names whose meaning the edits changed or gave.
    """

    def __init__(self, model: Model, kept: Collection[str] = ()) -> None:
        self.model = model
        self.record = TorchRecord(model)
        self.kept = kept
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.guesses: dict[str, str] = {}
        self.touched: set[str] = set()
        self._is_stale = False
        self._results = {tensor for graph in model.graph.walk() for tensor in graph.outputs}

    @functools.cached_property
    def modules(self) -> Modules:
        return Modules(self.model)

    @functools.cached_property
    def stored(self) -> dict[str, Constant]:
        """The initializers by name, as they were when this was first read."""
        return self.model.initializers

    @functools.cached_property
    def _root(self) -> Builder:
        return Builder(self.model)

    def builder(self) -> Builder:
        return self._root.child()

    def fresh(self, name: str) -> str:
        return self._root.names.fresh(name)

    def may_replace(self, tensor: Tensor) -> bool:
        return tensor.name not in self.kept and tensor not in self._results

    def add(self, name: str, weight: Weight, note: str, *related: str) -> Constant:
        """A new initializer. No bytes are copied."""
        self.model.graph.initializers.append(tensor := Constant(name, weight))
        self.note(tensor, note, *related)
        return tensor

    def note(self, tensor: Tensor, note: str, *related: str) -> None:
        self.notes[tensor.name] += [note] * (note not in self.notes[tensor.name])
        self.touched.update((tensor.name, *related))

    def guess(self, tensor: Tensor, reason: str) -> None:
        self.guesses.setdefault(tensor.name, reason)

    def redirect(self, uses: Iterable[Use], tensor: Tensor) -> None:
        """Lists of readers are stale until `relink`."""
        for node, position in uses:
            list.__setitem__(node.inputs, position, tensor)
        self._is_stale = True

    def relink(self) -> None:
        if self._is_stale:
            relink(self.model)
        self._is_stale = False

    def replace(self, replacements: Mapping[Tensor, Tensor], nodes: Sequence[Node] = ()) -> None:
        """Removes the keys, and the nodes that made them. `nodes` compute the replacements from initializers."""
        if not replacements:
            return
        for graph in list(self.model.graph.walk()):
            graph.nodes = [node for node in graph.nodes if replacements.keys().isdisjoint(node.outputs)]
            graph.initializers = [tensor for tensor in graph.initializers if tensor not in replacements]
        self.model.graph.inputs = [tensor for tensor in self.model.graph.inputs if tensor not in replacements]
        self.model.graph.nodes[:0] = nodes
        replace_everywhere(self.model, dict(replacements))
