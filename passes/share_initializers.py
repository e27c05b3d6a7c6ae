"""Stores equal initializers once."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

from ..graph import Constant, Model, Tensor, normalize, prune
from ..graph.edit import substitute
from .base import Pass


@dataclass
class ShareInitializers(Pass):
    """Makes the readers of equal initializers read one. An initializer that is also an input keeps its own."""

    def apply(self, model: Model) -> None:
        normalize(model)
        alike = defaultdict(list)
        for tensor in model.graph.initializers:
            if tensor not in model.graph.inputs and tensor.dtype != object:
                alike[tensor.dtype, tensor.shape].append(tensor)
        replacements: dict[Tensor, Tensor] = {}
        for group in alike.values():
            first: dict[bytes, Constant] = {}
            for tensor in group if len(group) > 1 else ():
                digest = hashlib.sha256()
                for chunk in tensor.weight.chunks():
                    digest.update(chunk)
                if first.setdefault(digest.digest(), tensor) is not tensor:
                    replacements[tensor] = first[digest.digest()]
        substitute(model, replacements)
        prune(model)
