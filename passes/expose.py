"""Makes intermediate tensors outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import Model, infer_types
from ..graph.errors import OptionError, suggestion
from ..graph.parameters.selection import as_patterns, named_by
from .pipeline.base import Pass


@dataclass
class Expose(Pass):
    """Adds tensors of the main graph to the outputs, by exact name or glob. Put it first: other passes drop names."""

    tensors: str | Sequence[str] = "*"

    def apply(self, model: Model) -> None:
        named = {tensor.name: tensor for node in model.graph.nodes for tensor in node.outputs if tensor.name}
        chosen = []
        for pattern in as_patterns(self.tensors):
            names = named_by(pattern, named)
            if not names:
                raise OptionError(f"no node of the main graph writes {pattern!r}.{suggestion(pattern, named)}")
            chosen += [named[name] for name in names]
        infer_types(model)
        for tensor in set(chosen).difference(model.graph.outputs):
            tensor.shape = tensor.dims and tuple(size if isinstance(size, int) else None for size in tensor.dims)
        model.graph.outputs = list(dict.fromkeys([*model.graph.outputs, *chosen]))
