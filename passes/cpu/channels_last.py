"""Keeps the activations of a convolutional network with their channels last, as XLA's CPU kernels want them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Builder, Model, Node, Tensor, dtypes, prune, rewrite
from ...graph.edit import constant_of
from ...graph.filter_forms import TO_WINOGRAD
from ...graph.ir import SUTURE_DOMAIN
from ...graph.normalize.rewrites.registry import KEPT
from ...graph.traits import ELEMENTWISE, REDUCTIONS, is_static, mixed_axes, sizes, typed
from ..gradients.registry import generic_gradient
from ..pipeline.base import Pass

generic_gradient("suture.ArrangeFilters", "suture.ChannelsLastConv")
# With fewer channels or positions, Winograd's transforms cost more than the products that they save.
_MIN_WINOGRAD_CHANNELS = 48
_MIN_WINOGRAD_POSITIONS = 128


@dataclass
class ChannelsLast(Pass):
    """Moves the channels last around each convolution with static shapes, and leaves them there while it can.

    A 1x1 convolution becomes a matrix product, and a large 3x3 one uses Winograd's method. The initializers stay as the
    file has them, and nodes rearrange them.
    """

    def apply(self, model: Model) -> None:
        if any(node.kind == "Conv" for node in model.graph.nodes):
            move_channels_last(model)


def move_channels_last(model: Model, integers: bool = False) -> None:
    """With `integers` it moves them around each ConvInteger instead. That form has no gradient, and is Suture's own."""
    rewrite(model, _Mover(model, "ConvInteger" if integers else "Conv").move)
    prune(model)


class _Mover:
    """Transposes every result back, and lets readers in the new layout skip that. The rest is pruned afterwards."""

    def __init__(self, model: Model, kind: str) -> None:
        self._main, self._kind = set(model.graph.nodes), kind
        self._fixed = set(model.graph.initializers).difference(model.graph.inputs)
        for node in model.graph.nodes:
            if node.kind == "DequantizeLinear" and all(t in self._fixed or constant_of(t) for t in node.inputs):
                self._fixed.add(node.outputs[0])
        self._moved: dict[Tensor, Tensor] = {}

    def move(self, b: Builder, node: Node) -> list[Tensor] | None:
        if node not in self._main or node.kind in KEPT or not is_static(node):
            return None
        results: list[Tensor] | None
        if node.kind == self._kind == "ConvInteger":
            x = self._last(b, node.inputs[0], len(sizes(node.inputs[0])))
            results = b.node("ChannelsLastConvInteger", [x, *node.operands[1:]], 1, SUTURE_DOMAIN, **node.attrs)
        elif node.kind == self._kind:
            results = [self._conv(b, node)] if dtypes.is_float(node.outputs[0].dtype) else None
        else:
            results = self._follow(b, node) if any(tensor in self._moved for tensor in node.inputs) else None
        if results is None:
            return None
        rank = len(sizes(node.outputs[0]))
        results[0].dtype, results[0].dims = node.outputs[0].dtype, _rotated(node.outputs[0])
        restored = b.Transpose(results[0], perm=[0, rank - 1, *range(1, rank - 1)])
        self._moved[restored] = results[0]
        return [restored, *results[1:]]

    def _last(self, b: Builder, tensor: Tensor, rank: int) -> Tensor:
        dims = (1,) * (rank - len(sizes(tensor))) + sizes(tensor)
        if tensor in self._moved and len(sizes(tensor)) == rank:
            return self._moved[tensor]
        if not sizes(tensor):
            return tensor
        return typed(b.Transpose(b.Reshape(tensor, dims), perm=[0, *range(2, rank), 1]), (dims[0], *dims[2:], dims[1]))

    def _conv(self, b: Builder, node: Node) -> Tensor:
        x, w, bias = (*node.operands, None)[:3]
        assert x is not None and w is not None
        rank, attrs = len(sizes(x)), node.attrs
        x = self._last(b, x, rank)
        is_strided = max(strides := attrs.get("strides", [1])) > 1
        is_pointwise = math.prod(sizes(w)[2:]) == attrs.get("group", 1) == 1 and not any(attrs.get("pads", ()))
        if is_pointwise and not (is_strided and w in self._fixed):
            if is_strided:
                x = b.Slice(x, [0] * len(strides), sizes(node.inputs[0])[2:], list(range(1, rank - 1)), strides)
                x.dims = (*_rotated(node.outputs[0])[:-1], sizes(w)[1])
            if w in self._fixed:
                y = b.MatMul(x, typed(b.Flatten(_arranged(b, w, "taps"), axis=-1), sizes(w)[1::-1]))
            else:
                y = b.Reshape(b.Gemm(b.Flatten(x, axis=-1), b.Flatten(w), transB=1), _rotated(node.outputs[0]))
        else:
            tiled = _suits_winograd(node, w in self._fixed)
            form = ("winograd" if tiled else "taps") if w in self._fixed else None
            filters = _arranged(b, w, form) if form else w
            (y,) = b.kernel("ChannelsLastConv", _portable_conv, [x, filters], form=form, tiled=int(tiled), **attrs)
            y.dtype = x.dtype
        y.dims = _rotated(node.outputs[0])
        return y if bias is None else b.Add(y, bias)

    def _follow(self, b: Builder, node: Node) -> list[Tensor] | None:
        """The node in the new layout, if it has a form there."""
        rank, attrs = len(sizes(node.outputs[0])), dict(node.attrs)
        if node.kind == "BatchNormalization" and node.inputs[0] in self._moved:
            dims = _rotated(node.outputs[0])
            rows = typed(b.Flatten(self._moved[node.inputs[0]], axis=-1), (math.prod(dims[:-1]), dims[-1]))
            y, *statistics = b.node(node.op, [rows, *node.inputs[1:]], len(node.outputs), **attrs)
            y.dtype, y.dims = rows.dtype, rows.dims
            return [b.Reshape(y, dims), *statistics]
        if node.kind == "DynamicQuantizeLinear":
            return b.node(node.op, [self._moved[node.inputs[0]]], len(node.outputs))
        if len(node.outputs) > 1:
            return None
        if node.kind in ELEMENTWISE or node.kind == "Concat":
            attrs |= {"axis": _new_axis(attrs["axis"], rank)} if node.kind == "Concat" else {}
            return b.node(node.op, [tensor and self._last(b, tensor, rank) for tensor in node.operands], **attrs)
        if (x := self._moved.get(node.inputs[0])) is None:
            return None
        if node.kind in ("QuantizeLinear", "DequantizeLinear") and math.prod(sizes(node.inputs[1])) == 1:
            return b.node(node.op, [x, *node.operands[1:]], **attrs)
        if node.kind == "GlobalAveragePool":
            return [b.ReduceMean(x, list(range(1, rank - 1)))]
        if node.kind in REDUCTIONS and attrs.get("keepdims", 1) and (axes := mixed_axes(node)):
            return b.node(node.op, [x, [_new_axis(axis, rank) for axis in axes]])
        if node.kind in ("AveragePool", "MaxPool"):
            # The channels pass for one more spatial axis, with a window of one.
            attrs |= {name: [*attrs[name], 1] for name in ("dilations", "kernel_shape", "strides") if name in attrs}
            if pads := attrs.get("pads"):
                attrs["pads"] = [*pads[: rank - 2], 0, *pads[rank - 2 :], 0]
            (y,) = b.node(node.op, [typed(b.Unsqueeze(x, [1]), (sizes(x)[0], 1, *sizes(x)[1:]))], **attrs)
            y.dtype, y.dims = x.dtype, (sizes(x)[0], 1, *_rotated(node.outputs[0])[1:])
            return [b.Squeeze(y, [1])]
        return None


def _rotated(tensor: Tensor) -> tuple[int, ...]:
    batch, channels, *spatial = sizes(tensor)
    return batch, *spatial, channels


def _new_axis(axis: int, rank: int) -> int:
    return [0, rank - 1, *range(1, rank - 1)][axis]


def _suits_winograd(conv: Node, is_fixed: bool) -> bool:
    w, attrs = conv.inputs[1], conv.attrs
    batch, _, *spatial = sizes(conv.outputs[0])
    return (
        sizes(w)[2:] == (3, 3)
        and w.dtype.itemsize >= 4
        and {attrs.get("group", 1), *attrs.get("strides", ()), *attrs.get("dilations", ())} == {1}
        and min(sizes(w)[:2]) >= _MIN_WINOGRAD_CHANNELS
        and batch * math.prod(spatial)
        >= _MIN_WINOGRAD_POSITIONS * (1 if is_fixed else 4)  # or each call transforms them
        and min(spatial) > 1
    )


def _arranged(b: Builder, w: Tensor, form: str) -> Tensor:
    (filters,) = b.kernel("ArrangeFilters", _portable_arrangement, [w], form=form)
    outputs, inputs, *kernel = sizes(w)
    filters.dtype, filters.dims = w.dtype, (*(kernel if form == "taps" else [16]), inputs, outputs)
    return filters


def _portable_arrangement(b: Builder, w: Tensor, *, form: str) -> list[Tensor]:
    if form == "taps":
        return [b.Transpose(w, perm=[*range(2, len(sizes(w))), 1, 0])]
    return [b.Einsum(b.like(TO_WINOGRAD, w), b.Reshape(w, [0, 0, 9]), equation="vt,oit->vio")]


def _portable_conv(b: Builder, x: Tensor, w: Tensor, *, form: str | None, tiled: int, **attrs: Any) -> list[Tensor]:
    rank = len(sizes(x))
    if form == "taps":
        w = b.Transpose(w, perm=[rank - 1, rank - 2, *range(rank - 2)])
    elif form == "winograd":
        w = b.Reshape(b.Einsum(b.like(np.linalg.pinv(TO_WINOGRAD), w), w, equation="tv,vio->oit"), [0, 0, 3, 3])
    y = b.Conv(b.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]), w, **attrs)
    return [b.Transpose(y, perm=[0, *range(2, rank), 1])]
