"""Ops whose old forms compute something else."""

import numpy as np

from ...builder import Builder
from ...edit import constant_of
from ...errors import UnsupportedError
from ...ir import Node, Tensor
from .registry import Replacement, changed, set_operands

_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def _align_second_operand(b: Builder, node: Node, axis: int) -> None:
    """Makes the second operand broadcast from `axis` of the first, and no longer from the end."""
    first, second = node.inputs
    if first.rank is None or second.rank is None:
        raise UnsupportedError(f"{node.label} broadcasts from axis {axis}, and the ranks of its inputs are unknown")
    if trailing := list(range(second.rank, first.rank - axis % max(first.rank, 1))):
        node.inputs[1] = b.Unsqueeze(second, trailing)


@changed(7, *_BROADCASTING)
def _broadcast_from_axis(b: Builder, node: Node) -> None:
    axis = node.attrs.pop("axis", None)
    if node.attrs.pop("broadcast", 0) and axis is not None:
        _align_second_operand(b, node, axis)


@changed(7, "PRelu")
def _slope_for_each_channel(b: Builder, node: Node) -> None:
    if node.inputs[1].rank == 1:
        _align_second_operand(b, node, 1)


@changed(9, "BatchNormalization")
def _statistics_for_each_position(b: Builder, node: Node) -> Replacement:
    if node.attrs.pop("spatial", 1):
        return None
    x, *parameters = node.inputs
    flat = [b.Flatten(x), *(b.Reshape(parameter, [-1]) for parameter in parameters)]
    y, *statistics = _batch_normalization(b, node, flat)
    return [b.Reshape(y, b.Shape(x)), *(b.Reshape(statistic, b.Shape(parameters[0])) for statistic in statistics)]


@changed(14, "BatchNormalization")
def _outputs_select_training(b: Builder, node: Node) -> Replacement:
    return _batch_normalization(b, node, list(node.inputs)) if len(node.outputs) > 1 else None


def _batch_normalization(b: Builder, node: Node, operands: list[Tensor]) -> list[Tensor]:
    if not any(tensor.name for tensor in node.outputs[1:]):
        return b.node(node.op, operands, **node.attrs)
    results = b.node(node.op, operands, 3, **node.attrs, training_mode=1)
    if len(node.outputs) > 3:  # the batch's own statistics are the running ones with no momentum
        results += b.node(node.op, operands, 3, momentum=0.0, training_mode=1)[1:]
    return results


@changed(10, "Dropout")
def _mask_of_floats(b: Builder, node: Node) -> Replacement:
    y, *masks = _old_dropout(b, node)
    return [y, *(b.CastLike(mask, y) for mask in masks)]


def _old_dropout(b: Builder, node: Node) -> list[Tensor]:
    """The old definitions leave the mask open. onnxruntime's is all false, where today's is all true."""
    y, *masks = b.node("Dropout", [node.inputs[0], np.float32(node.attrs.get("ratio", 0.5))], len(node.outputs))
    return [y, *map(b.Not, masks)]


changed(12, "Dropout")(_old_dropout)


@changed(11, "Resize")
def _asymmetric_resize(b: Builder, node: Node) -> Tensor:
    """The nearest pixel was the one before along an axis that grows, and the one after along an axis that shrinks."""
    (x, scales), mode = node.inputs, node.attrs.get("mode", "nearest")
    constant = constant_of(scales)
    if mode != "nearest" or (constant is not None and (constant.values >= 1).all()):
        return asymmetric_resize(b, x, scales, mode)
    return asymmetric_resize(b, asymmetric_resize(b, x, b.Min(scales, 1), mode, "ceil"), b.Max(scales, 1), mode)


def asymmetric_resize(b: Builder, x: Tensor, scales: Tensor, mode: str, rounding: str = "floor") -> Tensor:
    return b.Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding)


@changed(18, "Resize")
def _empty_placeholders(b: Builder, node: Node) -> None:
    """An unused operand was an empty tensor, and now has to be left out."""
    roi, scales, sizes = [*node.operands[1:], None, None, None][:3]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    has_sizes = sizes is not None and sizes.dims != (0,)
    set_operands(node, 1, [roi if crops else None, *((None, sizes) if has_sizes else (scales,))])


@changed(13, "Softmax", "LogSoftmax", "Hardmax")
def _flattening_softmax(b: Builder, node: Node) -> Tensor | None:
    """The old forms work on all axes from `axis` on, taken together."""
    x, axis = node.inputs[0], node.attrs.setdefault("axis", 1)
    if axis == -1 or axis + 1 == x.rank:
        return None
    (rows,) = b.node(node.op, [b.Flatten(x, axis=axis)], axis=-1)
    return b.Reshape(rows, b.Shape(x), allowzero=1)


@changed(21, "GroupNormalization")
def _parameters_for_each_group(b: Builder, node: Node) -> None:
    x, *parameters = node.inputs
    group_size = b.Div(b.Shape(x, start=1, end=2), node.attrs["num_groups"])
    set_operands(node, 1, [b.Reshape(b.Expand(b.Unsqueeze(each, [1]), group_size), [-1]) for each in parameters])
