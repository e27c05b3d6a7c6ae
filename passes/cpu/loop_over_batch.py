"""Runs the wide layers of a convolutional network a few images at a time."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ...graph import Builder, Model, Node, Tensor, Variable, infer_types, last_uses
from ...graph.processor import host_processor
from ...graph.schemas import draws
from ...graph.traits import PRODUCTS, RESHAPES, axis_map, is_projection, is_static, sizes
from ..pipeline.base import Pass
from .layers import CONVOLUTION

_MIN_PART_BYTES = 2 << 20
# With fewer rows, a product spends its time on reading the weights again.
_MIN_ROWS = 512
# More cores cannot share the work of one part evenly, and together have caches enough for the batch.
_MAX_CORES = 4


@dataclass
class LoopOverBatch(Pass, named=False):
    """Puts each run of layers with large activations in a Scan over parts of the batch. It follows `ChannelsLast`.

    The activations then stay in the processor's cache, and the memory for them no longer grows with the batch.
    """

    name = "loop-over-batch"

    def apply(self, model: Model) -> None:
        graph = model.graph
        if host_processor().cores > _MAX_CORES or not any(node.kind == CONVOLUTION for node in graph.nodes):
            return
        infer_types(model)
        images = [node.outputs[0] for node in graph.nodes if node.kind == CONVOLUTION and is_static(node)]
        if not images or (parts := _count_parts(max(images, key=_bytes))) < 2:
            return
        data, fixed, varying = set(model.required_inputs), [], []
        for node in graph.nodes:
            if data.isdisjoint(node.reads()):
                fixed.append(node)
            else:
                varying.append(node)
                data.update(node.outputs)
        last_read = last_uses(varying, graph.outputs)
        b, end = Builder(model), 0
        for splits, group in itertools.groupby(varying, lambda node: _splits(node, data, parts)):
            run = list(group)
            end += len(run)
            written = [tensor for node in run for tensor in node.outputs]
            if splits and _pays(run, parts) and (results := [t for t in written if last_read.get(t, -1) >= end]):
                _add_loop(b, run, data, results, parts)
            else:
                b.nodes += run
        graph.nodes = fixed + b.nodes


def _bytes(tensor: Tensor) -> int:
    return math.prod(sizes(tensor)) * tensor.dtype.itemsize


def _count_parts(largest: Tensor) -> int:
    batch = sizes(largest)[0]
    return next((n for n in range(min(batch, _bytes(largest) // _MIN_PART_BYTES), 1, -1) if batch % n == 0), 1)


def _is_product(node: Node) -> bool:
    return node.kind in (CONVOLUTION, "MatMul")


def _pays(run: Sequence[Node], parts: int) -> bool:
    return sum(map(_is_product, run)) > 1 and max(_bytes(node.outputs[0]) for node in run) >= parts * _MIN_PART_BYTES


def _splits(node: Node, data: Collection[Tensor], parts: int) -> bool:
    """Whether the node may run on each part of its operands' first axis by itself."""
    if not is_static(node) or len(node.outputs) > 1 or node.graphs or draws(node):
        return False
    own, dims = [tensor for tensor in node.inputs if tensor in data], sizes(node.outputs[0])
    if not all(sizes(tensor) and sizes(tensor)[0] % parts == 0 for tensor in (*own, *node.outputs)):
        return False
    if node.kind in RESHAPES:
        return own == node.inputs[:1]
    if node.kind in PRODUCTS or node.kind == CONVOLUTION:
        is_layer = node.kind == CONVOLUTION or (_is_product(node) and is_projection(node))
        if not is_layer or math.prod(dims[:-1]) < parts * _MIN_ROWS:
            return False
    axes = axis_map(node)
    along = [(k, axis) for k, axis in axes.members(0) if sizes(node.inputs[k])[axis] > 1] if axes else []
    return bool(along) and along == [(k, 0) for k, tensor in enumerate(node.inputs) if tensor in data]


def _add_loop(b: Builder, run: Sequence[Node], data: Collection[Tensor], results: list[Tensor], parts: int) -> None:
    written = {node.outputs[0] for node in run}
    operands = list(dict.fromkeys(t for node in run for t in node.inputs if t in data and t not in written))

    def body(inner: Builder, *formals: Tensor) -> list[Tensor]:
        twins = dict(zip(operands, formals))
        for node in run:
            inputs = [twins.get(tensor, tensor) if tensor.name else None for tensor in node.inputs]
            if node.kind in RESHAPES:
                twins[node.outputs[0]] = inner.Reshape(inputs[0], [-1, *sizes(node.outputs[0])[1:]])
            else:
                (twins[node.outputs[0]],) = inner.node(node.op, inputs, 1, node.domain, **node.attrs)
                inner.nodes[-1].name = node.name
            twins[node.outputs[0]].dtype = node.outputs[0].dtype
        return [twins[tensor] for tensor in results]

    graph = b.subgraph(body, *(Variable("part", tensor.dtype) for tensor in operands))
    divided = [b.Reshape(tensor, [parts, -1, *sizes(tensor)[1:]]) for tensor in operands]
    for tensor, stacked in zip(
        results, b.node("Scan", divided, len(results), body=graph, num_scan_inputs=len(divided))
    ):
        b.Reshape(stacked, list(sizes(tensor)))
        b.nodes[-1].outputs = [tensor]
