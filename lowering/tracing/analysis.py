"""What can be said of a model before tracing: whether it can be lowered, and what must be known while tracing."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from ...graph import Constant, Model, Node, Tensor, dtypes
from ...graph.attention_constants import attention_constants
from ...graph.errors import UnsupportedError, abridged
from ...graph.ir import is_fixed
from ...graph.normalize.functions import has_standard_body, key_of, local_functions
from ...graph.parameters.selection import shape_constants
from ...graph.schemas import is_random
from ...graph.traits import READS_ONLY_THE_SHAPE
from ..compat import HAS_FLOAT6
from ..registry import RULES, TRACED_RULES
from .host import host_nodes

__all__ = ["TraceTimeValues", "check_supported", "host_nodes", "unsupported_nodes"]

# The ops with which exporters make a shape out of sizes.
SIZE_ARITHMETIC = {"Add", "Cast", "Ceil", "Concat", "Div", "Equal", "Floor", "Gather", "Identity", "Max", "Min"} | {
    "Mod", "Mul", "Neg", "Reshape", "Slice", "Squeeze", "Sub", "Unsqueeze", "Where"
}  # fmt: skip
MAX_RANK = 8

_MAX_COMPILED_IN_SIZE = 1024


def unsupported_nodes(model: Model) -> dict[str, list[Node]]:
    functions = local_functions(model)
    on_host = set(host_nodes(model))
    missing = defaultdict(list)
    for node in model.graph.all_nodes():
        if not (
            node.kind in RULES or node in on_host or key_of(node) in functions or has_standard_body(node, model.opsets)
        ):
            missing[node.kind].append(node)
    return dict(sorted(missing.items()))


def check_supported(model: Model) -> None:
    if missing := unsupported_nodes(model):
        lines = [
            f"  {kind}: {abridged((repr(node.name or node.outputs[0].name) for node in nodes), 3)}"
            for kind, nodes in missing.items()
        ]
        raise UnsupportedError("\n".join(["the model uses ops that Suture cannot lower:", *lines]))
    for graph in () if HAS_FLOAT6 else model.graph.walk():
        for tensor in graph.defined():
            if tensor.dtype is not None and tensor.dtype.kind == "V" and tensor.dtype.name.startswith("float6_"):
                raise UnsupportedError(f"{tensor.name!r} has the type {tensor.dtype}, which needs jax 0.12 or later")


class TraceTimeValues:
    """Finds the part of a graph that is computed while tracing.

    Args:
        variable: Initializers that must stay arguments, because they are trained.

    Attributes:
        nodes: The nodes that lead to an operand which a rule needs to know, from shapes, sizes and constants alone.
        initializers: The small initializers that are compiled in, and the strings. All others are arguments.
        inputs: The graph inputs that give such an operand, like a fed Reshape target.
        offsets: Those that give only the bounds of a window, like a Slice's. It is enough to know the window's size.
        awaited: For a node, those of these operands that depend on data.
    """

    def __init__(self, model: Model, variable: Collection[str] = ()) -> None:
        graph = model.graph
        small: set[Tensor] = {
            tensor
            for tensor in graph.initializers
            if tensor.weight.size <= _MAX_COMPILED_IN_SIZE and tensor.name not in variable
        }
        settings = {tensor for tensor in small if not dtypes.is_float(tensor.dtype) or tensor.weight.size == 1}
        self.nodes: set[Node] = set()
        self.initializers: set[Tensor] = {t for t in graph.initializers if t.dtype == object}
        self.initializers |= shape_constants(model) & small
        self.initializers |= {t for t in attention_constants(model) if t in small or t.dtype == bool}
        nodes = list(_in_running_order(graph.nodes))
        needed = {node: _operands(node, "known") for node in nodes}
        constant, from_settings = _derivable(nodes, small), _derivable(nodes, settings)
        self._collect({t for tensors in needed.values() for t in tensors} & constant)
        self._collect({t for node in nodes for t in _operands(node, "hints")} & from_settings)

        windows = {n for n in nodes if n.kind in TRACED_RULES and _trigger(n) not in constant}
        sizes = {t for node in nodes if node not in windows for t in needed[node]}
        offsets = {t for node in windows for t in needed[node]}
        shapes = {t for t in model.required_inputs if t in sizes or t in offsets or _may_be_shape(t)}
        fed = _derivable(nodes, settings | shapes)
        self.inputs = self._collect(sizes & fed) & shapes
        self.offsets = self._collect(offsets & fed) & shapes

        given = constant | _derivable(nodes, settings | self.inputs)
        self.awaited = {node: tensors for node in nodes if (tensors := [t for t in needed[node] if t not in given])}
        # Once a cut has fetched a size, what the graph derives from it must be known too.
        arithmetic = size_arithmetic([tensor for tensors in self.awaited.values() for tensor in tensors])
        self._collect({tensor for node in arithmetic for tensor in node.inputs} & from_settings)
        self.nodes |= arithmetic
        self.inputs |= {tensor for tensor in graph.inputs if tensor in self.initializers and tensor.dtype != object}

    def _collect(self, wanted: set[Tensor]) -> set[Tensor]:
        """Adds what `wanted` is computed from, and returns the graph inputs among that."""
        inputs, pending = set(), list(wanted)
        while pending:
            tensor = pending.pop()
            if isinstance(tensor, Constant):
                self.initializers.add(tensor)
            elif (node := tensor.producer) is None:
                inputs.add(tensor)
            elif node not in self.nodes:
                self.nodes.add(node)
                if node.kind not in READS_ONLY_THE_SHAPE:
                    pending += node.reads()
        return inputs

    def sizes_for(self, node: Node) -> list[Tensor]:
        """The awaited operands that decide the node's shapes. Where a window starts does not."""
        awaited = self.awaited.get(node, [])
        return [] if node.kind in TRACED_RULES and _trigger(node) in awaited else awaited


def size_arithmetic(tensors: Collection[Tensor], among: Collection[Node] | None = None) -> set[Node]:
    """The nodes that make `tensors` out of sizes."""
    found: set[Node] = set()
    pending = list(tensors)
    while pending:
        node = pending.pop().producer
        if node and node.kind in SIZE_ARITHMETIC and node not in found and (among is None or node in among):
            found.add(node)
            pending += node.inputs
    return found


def _trigger(node: Node) -> Tensor:
    return node.inputs[TRACED_RULES[node.kind][0]]


def _operands(node: Node, role: str) -> list[Tensor]:
    # A Vjp node starts with the inputs of the op that it differentiates.
    kind = node.attrs.get("forward_op", node.kind)
    positions = set(getattr(RULES[kind], role)) if kind in RULES else set()
    if kind == "Loop" and role == "known" and (node.kind != kind or len(node.outputs) > len(node.inputs) - 2):
        positions.add(0)  # the trip count is the length of the scan outputs, and of what a gradient keeps
    inputs = node.inputs[: node.attrs.get("forward_inputs")]
    return [tensor for position, tensor in enumerate(inputs) if position in positions and tensor.name]


def _may_be_shape(tensor: Tensor) -> bool:
    is_integer = tensor.dtype is not None and tensor.dtype.kind == "i"
    return is_fixed(tensor.shape) and is_integer and len(tensor.shape) <= 1 and math.prod(tensor.shape) <= MAX_RANK


def _derivable(nodes: list[Node], sources: set[Tensor]) -> set[Tensor]:
    """The tensors that follow from `sources` and from shapes."""
    derivable = set(sources)
    for node in nodes:
        if node.kind in READS_ONLY_THE_SHAPE or (derivable.issuperset(node.reads()) and not _may_draw(node)):
            derivable.update(node.outputs)
    return derivable


def _may_draw(node: Node) -> bool:
    return is_random(node.kind) or any(_may_draw(inner) for graph in node.graphs for inner in graph.nodes)


def _in_running_order(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        for graph in node.graphs:
            yield from _in_running_order(graph.nodes)
        yield node
