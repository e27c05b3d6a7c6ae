"""The IR, and reading and writing ONNX. Nothing here imports JAX."""

from .builder import Builder
from .edit import prune, rewrite
from .inference import infer_types
from .ir import Constant, Graph, Model, Node, Tensor, Variable
from .listing import listing
from .normalize import normalize

__all__ = [
    "Builder",
    "Constant",
    "Graph",
    "Model",
    "Node",
    "Tensor",
    "Variable",
    "infer_types",
    "listing",
    "normalize",
    "prune",
    "rewrite",
]
