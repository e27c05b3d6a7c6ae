"""The attention op, on padded examples, queries and keys."""

import numpy as np

from ....graph import Node
from ....graph import attention as op
from .alignment import gapless, matched, require_whole
from .padder import Padded, Padder, pads
from .sizes import Axis, Unhandled


@pads(op.ATTENTION)
def attention(p: Padder, node: Node, *inputs: Padded | None) -> list[Padded]:
    x = op.Operands(*inputs)
    if x.lengths or x.segments or (x.mask and x.mask.tensor.dtype == bool):
        raise Unhandled("it was made for one shape")
    require_whole(*(each.axes[axis] for each in x[:3] for axis in (1, 3)))
    names = [name for name in ("q", "k", "v", "bias", "mask", "keep") if getattr(x, name)]
    parts = [gapless(p, each, 2) for each in x[:3]] + [getattr(x, name) for name in names[3:]]

    def shared(axis: int, *own: tuple[int, int]) -> Axis:
        """Lines up some axes of q, k and v with one of each table that is not broadcast along it."""
        tables = [k for k in range(3, len(parts)) if len(parts[k].axes) >= -axis and parts[k].axes[axis].capacity != 1]
        return matched(p, parts, [*own, *((k, axis) for k in tables)])

    axes = shared(-4, (0, 0), (1, 0), (2, 0)), shared(-3, (0, 1)), shared(-2, (0, 2)), shared(-1, (1, 2), (2, 2))
    x = x._replace(**dict(zip(names, parts)))
    mask = Padded(x.mask.tensor if x.mask else p.constant(0, np.float32), axes)
    if x.mask and p.differentiated and not node.attrs.get("guard"):  # the softmax of a padded query must stay finite
        mask = p.filled(mask, 0, [0, 2])
    mask = p.filled(mask, -np.inf, [3])
    bias = x.bias and p.filled(x.bias, 0, [-1] if x.bias.axes else [])
    has_mask = x.mask or axes[3].is_padded
    x = x._replace(k=p.filled(x.k, 0, [2]), v=p.filled(x.v, 0, [2]), bias=bias, mask=mask.tensor if has_mask else None)
    tensors = op.Operands(*(each.tensor if isinstance(each, Padded) else each for each in x))
    y, *weights = p.kernel("FusedAttention", op.body, op.given(tensors), len(node.outputs), **node.attrs)
    return [Padded(y, (*axes[:3], x.v.axes[3])), *(Padded(each, axes) for each in weights)]
