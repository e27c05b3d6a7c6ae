"""Replaces each attention, in whatever form, with the attention op."""

from dataclasses import dataclass, replace

from ...graph import Builder, Model, Node, Tensor, normalize, prune, rewrite
from ...graph.attention import ATTENTION, Operands, Settings, attend
from ...graph.inference import complete_dims
from ...graph.traits import is_static, sizes, typed
from ..pipeline.base import Pass
from .matching import Match, Matcher
from .operands import bare_operands, reshaped
from .terms import Terms


@dataclass
class FuseAttention(Pass):
    """Replaces `softmax(q @ k.T) @ v`, with its scales, masks, biases and NaN guard, by one kernel.

    It needs static shapes. It leaves an attention alone if its weights are read elsewhere.

    Args:
        dropout: Whether to take in a Dropout that is on, which `InferenceMode` can then no longer turn off.
    """

    dropout: bool = False

    not_after = {"gradient": "the backward nodes read the attention's weights"}  # noqa: RUF012

    def apply(self, model: Model) -> None:
        normalize(model, to_compile=True)
        prune(model)
        found = [node for node in model.graph.nodes if node.kind in ("Softmax", ATTENTION)]
        if not found:
            return
        if any(node.inputs[0].dims is None for node in found):
            complete_dims(model)
        matcher, terms = Matcher(model, self.dropout), Terms(model)
        # Found beforehand, since a sweep leaves the lists of readers stale.
        matches = {node: match for node in model.graph.nodes if (match := matcher.match(node))}
        raised = {node for node in found if node.kind == ATTENTION and is_static(node) and len(node.outputs) == 1}

        def fuse(b: Builder, node: Node) -> Tensor | None:
            if node in matches:
                return _fused(b, matches[node], node, terms)
            return _tidied(b, node, terms) if node in raised else None

        rewrite(model, fuse)
        prune(model)


def _fused(b: Builder, match: Match, node: Node, terms: Terms) -> Tensor:
    q, k, v, scale = bare_operands(b, match, node.inputs[1])
    bias, mask, keep = terms.of_steps(b, match.steps, match.dims)
    ratio, training = (*match.dropout.operands, None, None)[1:3] if match.dropout else (None, None)
    seed = match.dropout.attrs.get("seed") if match.dropout else None
    settings = Settings(
        scale, match.softcap, guard=match.guard, wide=1 if q.dtype != match.product.inputs[0].dtype else None, seed=seed
    )
    y = _attend(b, Operands(q, k, v, bias, mask, keep, ratio=ratio, training=training), settings)
    return reshaped(b, typed(b.cast(y, node.outputs[0].dtype), sizes(y)), sizes(node.outputs[0]))


def _tidied(b: Builder, node: Node, terms: Terms) -> Tensor | None:
    """ONNX's Attention has one operand for both the bias and the mask."""
    x, settings = Operands(*node.operands), Settings(**node.attrs)
    if x.bias or not x.mask or x.keep or x.mask.dtype == bool:
        return None
    bias, mask = terms.split(b, x.mask)
    return bias and _attend(b, x._replace(bias=bias, mask=mask), settings)


def _attend(b: Builder, x: Operands, settings: Settings) -> Tensor:
    y = attend(b, x, replace(settings, grouped=1 if sizes(x.q)[1] != sizes(x.k)[1] else None))
    y.dims = (*sizes(x.q)[:3], sizes(x.v)[3])
    return y
