"""Ops that ONNX has deprecated, and the experimental ones that it dropped at opset 10."""

import numpy as np

from ...builder import Builder
from ...ir import Node, Tensor
from ...schemas import MIN_OPSET
from .behavior import asymmetric_resize
from .registry import changed

_END = np.iinfo(np.int64).max


@changed(MIN_OPSET, "Scatter")
def _scatter(b: Builder, node: Node) -> None:
    node.op = "ScatterElements"


@changed(MIN_OPSET, "Upsample")
def _upsample(b: Builder, node: Node) -> Tensor:
    x, attrs = node.inputs[0], node.attrs
    if len(node.inputs) > 1:
        scales = node.inputs[1]
    else:
        scales = b.constant(attrs.get("scales") or [1, 1, attrs["height_scale"], attrs["width_scale"]], np.float32)
    return asymmetric_resize(b, x, scales, "nearest" if attrs.get("mode", "nearest") == "nearest" else "linear")


@changed(10, "DynamicSlice")
def _dynamic_slice(b: Builder, node: Node) -> None:
    node.op = "Slice"


@changed(10, "Affine")
def _affine(b: Builder, node: Node) -> Tensor:
    return b.Add(b.Mul(node.inputs[0], node.attrs.get("alpha", 1.0)), node.attrs.get("beta", 0.0))


@changed(10, "ImageScaler")
def _image_scaler(b: Builder, node: Node) -> Tensor:
    scaled = b.Mul(node.inputs[0], node.attrs.get("scale", 1.0))
    return b.Add(scaled, [[[bias]] for bias in node.attrs.get("bias", [0.0])])


@changed(10, "Scale")
def _scale(b: Builder, node: Node) -> Tensor:
    return b.Mul(node.inputs[0], node.attrs.get("scale", 1.0))


@changed(9, "MeanVarianceNormalization")
def _mean_variance_normalization(b: Builder, node: Node) -> Tensor:
    x, axes = node.inputs[0], [0, 1, 2, 3] if node.attrs.get("across_channels") else [0, 2, 3]
    if node.attrs.get("normalize_variance", 1):
        return b.MeanVarianceNormalization(x, axes=axes)
    return b.Sub(x, b.ReduceMean(x, axes))


@changed(10, "ScaledTanh")
def _scaled_tanh(b: Builder, node: Node) -> Tensor:
    return b.Mul(b.Tanh(b.Mul(node.inputs[0], node.attrs.get("beta", 1.0))), node.attrs.get("alpha", 1.0))


@changed(10, "ParametricSoftplus")
def _parametric_softplus(b: Builder, node: Node) -> Tensor:
    return b.Mul(b.Softplus(b.Mul(node.inputs[0], node.attrs.get("beta", 1.0))), node.attrs.get("alpha", 1.0))


@changed(10, "Crop")
def _crop(b: Builder, node: Node) -> Tensor:
    left, top, right, bottom = node.attrs.get("border", [0] * 4)
    sizes = node.attrs.get("scale")
    ends = [top + sizes[0], left + sizes[1]] if sizes else [-bottom or _END, -right or _END]
    return b.Slice(node.inputs[0], [top, left], ends, [2, 3])
