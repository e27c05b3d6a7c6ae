"""Low-rank adapters: adding them beside a model's weights, and merging them in."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Constant, Model, Node, Tensor, infer_types, prune, rewrite
from ...graph.errors import OptionError, suggestion
from ...graph.normalize.functions import inline_functions
from ...graph.parameters.analysis import lift_weights
from ...graph.parameters.module_paths import module_path
from ...graph.parameters.restoring import Restoration
from ...graph.parameters.selection import as_patterns, matching
from ...graph.weights.handles import Weight
from ..pipeline.base import Pass
from .linear_layers import Linear, as_linear, last_node, real_input, real_output

# On the Add node that joins an adapter to its layer; the value is the adapter's scale.
_SCALE = "suture.lora_scale"
_SUFFIXES = (".lora_A.weight", ".lora_B.weight")


def _layer_name(node: Node, layer: Linear) -> str:
    name = layer.weight.name
    if name.endswith(".weight") and len(layer.weight.outputs) == 1:
        return name.removesuffix(".weight")
    return module_path(node) or name.removesuffix(".weight")


@dataclass
class LoRA(Pass):
    """Adds `alpha / rank * x @ A.T @ B.T` to linear layers, whose own weights may be float or quantized.

    The new weights are `<layer>.lora_A.weight` [rank, inputs] and `<layer>.lora_B.weight` [outputs, rank], as in PEFT.
    B starts at zero, so the model's outputs do not change. The opset stays as it is.

    Args:
        targets: Patterns for the layers, by module path, node name or weight name.
        alpha: By default equal to `rank`.
        seed: Seeds the values of A.

    Example:
        LoRA(["q_proj", "v_proj"], rank=8)
    """

    targets: str | Sequence[str] = "*"
    rank: int = 8
    alpha: float | None = None
    seed: int = 0

    name = "lora"
    not_after = {  # noqa: RUF012
        "gradient": "the adapters would have no gradient",
        "assign-streams": "the adapters would have no stream",
    }

    def __post_init__(self) -> None:
        if self.rank < 1:
            raise OptionError(f"lora: rank must be at least 1; found {self.rank}")

    def apply(self, model: Model) -> None:
        inline_functions(model)
        lift_weights(Restoration(model))
        infer_types(model)
        layers = self._select(model)
        scale = (self.rank if self.alpha is None else self.alpha) / self.rank
        pairs: dict[tuple[str, Linear], list[Constant]] = {}
        ends = {last_node(node): node for node in layers}

        def adapt(b: Builder, last: Node) -> Tensor | None:
            if (node := ends.get(last)) is None:
                return None
            layer = layers[node]
            if (key := (_layer_name(node, layer), layer)) not in pairs:
                pairs[key] = self._new_pair(b, key[0], layer)
            x = real_input(b, node)
            for factor in pairs[key]:
                x = b.MatMul(x, b.cast(b.Transpose(factor, perm=[1, 0]), x.dtype or factor.dtype))
            y, tables = real_output(b, last)
            total = b.Add(y, b.Mul(x, scale))
            b.nodes[-1].metadata[_SCALE] = repr(scale)
            return b.QuantizeLinear(total, *tables) if tables else total

        rewrite(model, adapt)

    def _select(self, model: Model) -> dict[Node, Linear]:
        if adapters(model):
            raise OptionError("the model already has adapters; merge them first with MergeLoRA")
        layers = {node: layer for node in model.graph.all_nodes() if (layer := as_linear(node))}
        names = {
            node: [(name := _layer_name(node, layer)), f"{name}.weight", layer.weight.name, node.name]
            for node, layer in layers.items()
        }
        selected: dict[Node, Linear] = {}
        for pattern in as_patterns(self.targets):
            if not (nodes := matching(pattern, names)):
                hint = suggestion(pattern, (aliases[0] for aliases in names.values()))
                raise OptionError(f"no matrix product with a stored weight matches {pattern!r}.{hint}")
            selected |= {node: layers[node] for node in nodes}
        return selected

    def _new_pair(self, b: Builder, name: str, layer: Linear) -> list[Constant]:
        if name + _SUFFIXES[0] in b.names:
            name = b.names.fresh(f"{name}_")
        bound = 1 / math.sqrt(layer.inputs)
        down = np.random.default_rng([self.seed, zlib.crc32(name.encode())]).uniform(
            -bound, bound, (self.rank, layer.inputs)
        )
        values = (down.astype(np.float32), np.zeros((layer.outputs, self.rank), np.float32))
        pair = [Constant(b.names.fresh(name + suffix), value) for suffix, value in zip(_SUFFIXES, values)]
        b.model.graph.initializers += pair
        return pair


def adapters(model: Model) -> list[Constant]:
    """The weights that `LoRA` has added."""
    return [tensor for name, tensor in model.initializers.items() if name.endswith(_SUFFIXES)]


def adapter_scales(model: Model) -> list[float]:
    """The values of `alpha / rank` in the model."""
    return sorted({float(node.metadata[_SCALE]) for node in model.graph.all_nodes() if _SCALE in node.metadata})


@dataclass
class MergeLoRA(Pass):
    """Adds each adapter to its layer's weight, and removes it.

    An adapter stays a branch of the graph where rounding would spoil it: on a quantized layer, and on one in 16 bits
    whose weights are too coarse for the change.

    Args:
        tolerance: The largest error that rounding to 16 bits may leave, as a share of the change's norm.
    """

    tolerance: float = 0.02

    name = "merge-lora"

    def apply(self, model: Model) -> None:
        if not adapters(model):
            return
        infer_types(model)

        def merge(b: Builder, node: Node) -> Tensor | None:
            if _SCALE not in node.metadata or (base := node.inputs[0].producer) is None:
                return None
            layer, factors = as_linear(base), _factors(node.inputs[1])
            if layer is None or layer.is_quantized or len(factors) != 2:
                return None
            scale = float(node.metadata[_SCALE]) / base.attrs.get("alpha", 1.0)
            up, down = (factor.weight for factor in factors)
            merged = _MergedWeight(layer.weight.weight, layer.transposed, up, down, scale)
            if not merged.survives(base.inputs[1].dtype or layer.weight.dtype, self.tolerance):
                return None
            if _has_one_use(base.inputs[1]):
                layer.weight.weight = merged
            else:  # a tied weight's other readers keep the old values
                own = Constant(b.names.fresh(f"{layer.weight.name}.merged"), merged)
                model.graph.initializers.append(own)
                is_read_transposed = layer.transposed != bool(base.attrs.get("transB"))
                operand = b.Transpose(own, perm=[1, 0]) if is_read_transposed else own
                base.inputs[1] = b.cast(operand, base.inputs[1].dtype or own.dtype)
            (y,) = b.node(base.op, base.operands, **base.attrs)  # anew, so that it writes the layer's output itself
            b.nodes[-1].name, b.nodes[-1].metadata = base.name, base.metadata
            return y

        rewrite(model, merge)
        prune(model)


def _has_one_use(tensor: Tensor) -> bool:
    return len(tensor.outputs) == 1 and (tensor.producer is None or _has_one_use(tensor.producer.inputs[0]))


def _factors(branch: Tensor) -> list[Constant]:
    """B and A, from the scaled result of an adapter."""
    factors: list[Constant] = []
    node = branch.producer and branch.producer.inputs[0].producer
    while node and len(factors) < 2 and (layer := as_linear(node)):
        factors.append(layer.weight)
        node = node.inputs[0].producer
    return factors


class _MergedWeight(Weight):
    """Computed when it is read, so that saving holds one merged matrix at a time."""

    def __init__(self, base: Weight, transposed: bool, up: Weight, down: Weight, scale: float) -> None:
        super().__init__(base.dtype, base.shape)
        self._parts = base, up, down
        self._transposed = transposed
        self._scale = scale

    def load(self) -> np.ndarray:
        return (self._parts[0].load() + self._change()).astype(self.dtype)

    def survives(self, used_as: np.dtype, tolerance: float) -> bool:
        """Whether the change outlasts the rounding to the weight's own type, and then to the one it is used as."""
        if min(self.dtype.itemsize, used_as.itemsize) >= 4:
            return True
        before, after = (each.load().astype(used_as).astype(np.float32) for each in (self._parts[0], self))
        change = self._change()
        return bool(np.linalg.norm(after - before - change) <= tolerance * np.linalg.norm(change))

    def _change(self) -> np.ndarray:
        change = self._scale * (self._parts[1].load() @ self._parts[2].load())
        return change if self._transposed else change.T
