"""Makes one product of those that read the same rows, such as Q, K and V, or a gate and its up projection."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ...graph import Builder, Constant, Model, Node, Tensor, prune, rewrite
from ...graph.inference import complete_dims
from ...graph.traits import is_static, sizes
from ..pipeline.base import Pass
from ..prepare_weights import MAX_PREPARED_BYTES


class _Layer(NamedTuple):
    """A product with a weight. `last` is the node that adds its bias, if it has one."""

    product: Node
    last: Node
    bias: Tensor | None


@dataclass
class MergeSiblings(Pass, named=False):
    """Joins 16-bit weights side by side, which `PrepareWeights` then does once. The graph must be static.

    The rows are read once, and their gradient is one product in place of several and their sum.
    """

    name = "merge-siblings"

    def apply(self, model: Model) -> None:
        complete_dims(model)
        graph, families = model.graph, defaultdict(list)
        trained, outputs = set(graph.inputs), set(graph.outputs)
        for node in graph.nodes:
            weight = _stored(node.inputs[1]) if node.kind == "MatMul" and is_static(node) else None
            if weight is not None and len(weight.shape) == 2 and node.inputs[1].dtype.itemsize == 2:
                layer = _layer(node, outputs)
                bias_is_trained = layer.bias and _stored(layer.bias) in trained
                planned = tuple(item for item in node.metadata.items() if item[0].startswith("suture."))  # its stream
                families[
                    node.inputs[0], weight in trained, bias_is_trained, planned, _is_turned(node.inputs[1])
                ].append(layer)
        merged = {key: layers for key, layers in families.items() if len(layers) > 1}
        repeated = (x.product.inputs[1] for key, layers in merged.items() if not key[1] for x in layers)
        if sum(2 * sizes(weight)[0] * sizes(weight)[1] for weight in repeated) > MAX_PREPARED_BYTES * 0.9:
            merged = {key: layers for key, layers in merged.items() if key[1]}  # such products fill the card anyway
        family_of = {layer.last: layers for layers in merged.values() for layer in layers}
        results: dict[Node, Tensor] = {}

        def merge(b: Builder, node: Node) -> Tensor | None:
            if node in family_of and node not in results:
                results.update(zip((layer.last for layer in family_of[node]), _merged(b, family_of[node])))
            return results.get(node)

        if merged:
            graph.nodes.sort(key=lambda node: not (node.inputs and _stored(node.outputs[0])))  # weights' casts first
            rewrite(model, merge)
            prune(model)


def _stored(tensor: Tensor) -> Constant | None:
    """The initializer that `tensor` is, but for its type and the order of its axes."""
    while tensor.producer is not None and tensor.producer.kind in ("Cast", "Transpose"):
        tensor = tensor.producer.inputs[0]
    return tensor if isinstance(tensor, Constant) else None


def _is_turned(matrix: Tensor) -> bool:
    node = matrix.producer
    return node is not None and node.kind == "Transpose" and list(node.attrs.get("perm", (1, 0))) == [1, 0]


def _layer(product: Node, outputs: set[Tensor]) -> _Layer:
    (result,) = product.outputs
    if result not in outputs and len(result.outputs) == 1 and (add := result.outputs[0]).kind == "Add":
        bias = add.inputs[add.inputs[0] is result]
        if _stored(bias) and bias.dims == sizes(result)[-1:]:
            return _Layer(product, add, bias)
    return _Layer(product, product, None)


def _merged(b: Builder, layers: list[_Layer]) -> list[Tensor]:
    x, widths = layers[0].product.inputs[0], [sizes(layer.product.inputs[1])[1] for layer in layers]
    weights = [layer.product.inputs[1] for layer in layers]
    if turns := [each.producer for each in weights if _is_turned(each)]:  # they are joined as they are stored
        stacked = b.Concat(*(turn.inputs[0] for turn in turns), axis=0)
        weight, stacked.dims = b.Transpose(stacked, perm=[1, 0]), (sum(widths), sizes(x)[-1])
    else:
        weight = b.Concat(*weights, axis=1)
    y = b.MatMul(x, weight)
    weight.dims, y.dims = (sizes(x)[-1], sum(widths)), (*sizes(x)[:-1], sum(widths))
    if layers[0].bias is not None:
        bias = b.Concat(*(layer.bias for layer in layers), axis=0)
        y, bias.dims, dims = b.Add(y, bias), (sum(widths),), y.dims
        y.dims = dims
    parts = b.node("Split", [y, widths], len(layers), axis=-1)
    for part, width in zip(parts, widths):
        part.dims = (*sizes(x)[:-1], width)
    return parts
