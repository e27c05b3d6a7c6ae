"""The fused attention kernel, in standard ONNX. Its pass, its gradient and its lowering agree on this form.

    softmax(where(keep, scale * q @ k.T, fill) + bias) @ v

`q`, `k` and `v` are [..., length, size] with equal leading axes, and the other operands are optional. With `guarded`,
a weight that is NaN, as in a row with every key masked, becomes zero.
"""

from .builder import Builder
from .ir import Tensor

# Marks a forward node whose gradient is taken.
DIFFERENTIATED = "suture.differentiated"
# A score this low has no weight in any float type. It is about float16's lowest value.
MASKED = -6e4


def attention(b: Builder, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor | None, guarded: int) -> list[Tensor]:
    return [b.MatMul(weights(b, q, k, *masks, guarded=guarded), v)]


def weights(
    b: Builder,
    q: Tensor,
    k: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    keep: Tensor | None = None,
    fill: Tensor | None = None,
    *,
    guarded: int,
) -> Tensor:
    scores = b.MatMul(q if scale is None else b.Mul(q, b.CastLike(scale, q)), swap_last_axes(b, k, k.rank))
    if keep is not None:
        scores = b.Where(keep, scores, b.CastLike(fill, q))
    if bias is not None:
        scores = b.Add(scores, b.CastLike(bias, q))
    result = b.Softmax(scores, axis=-1)
    return b.Where(b.IsNaN(result), b.like(0, q), result) if guarded else result


def swap_last_axes(b: Builder, x: Tensor, rank: int | None) -> Tensor:
    assert rank is not None
    return b.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])
