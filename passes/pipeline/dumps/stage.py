"""What a dump keeps of the graph after one pass."""

from collections import Counter
from dataclasses import dataclass

from ....graph import Model, listing

COLUMNS = ("stage", "nodes", "initializers", "weight bytes", "seconds", "pass")


@dataclass(frozen=True)
class Stage:
    name: str
    text: str
    seconds: float
    ops: Counter[str]
    initializers: int
    weight_bytes: int
    listing: str

    @classmethod
    def of(cls, name: str, text: str, model: Model, seconds: float) -> "Stage":
        tensors = [tensor for graph in model.graph.walk() for tensor in graph.initializers]
        size = sum(weight.nbytes for weight in {tensor.weight for tensor in tensors})
        ops = Counter(node.kind for node in model.graph.all_nodes())
        return cls(name, text, seconds, ops, len(tensors), size, listing(model))

    def row(self) -> tuple[str, ...]:
        counts = (self.ops.total(), self.initializers, self.weight_bytes)
        return self.name, *(f"{count:,}" for count in counts), f"{self.seconds:.3f}", self.text
