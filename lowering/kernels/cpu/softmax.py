"""A CPU makes a product and its rows' maxima one kernel, which is twice as slow as two where the rows are long."""

from typing import Any

from ...ops.activations import log_softmax, softmax
from ...ops.losses import softmax_cross_entropy
from ...registry import lowers
from ...tracing.context import Array, current
from .fusion_barriers import unfused

_MAX_FUSED_ROW = 1024


def _apart(x: Array) -> Array:
    return unfused(x, is_nested=bool(current().nesting))


def _has_long_rows(x: Array, *, axis: int = -1) -> bool:
    return x.shape[axis] > _MAX_FUSED_ROW


@lowers("Softmax", platform="cpu", when=_has_long_rows)
def long_softmax(x: Array, **attrs: Any) -> Array:
    return softmax(_apart(x), **attrs)


@lowers("LogSoftmax", platform="cpu", when=_has_long_rows)
def long_log_softmax(x: Array, **attrs: Any) -> Array:
    return log_softmax(_apart(x), **attrs)


@lowers("SoftmaxCrossEntropyLoss", platform="cpu", when=lambda x, *_, **__: _has_long_rows(x, axis=1))
def long_cross_entropy(x: Array, *operands: Array, **attrs: Any) -> tuple[Array, Array]:
    return softmax_cross_entropy(_apart(x), *operands, **attrs)
