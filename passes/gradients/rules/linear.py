"""Matrix products."""

from ....graph import Builder, Tensor
from ..broadcasting import sum_to, unbroadcast
from ..registry import NotPortable, Terms, gradient
from .common import rank_of, swap_last_axes


@gradient("MatMul")
def matmul(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    if q.rank == 2:
        # One product over all rows, rather than a batch of them that is then summed.
        return (
            lambda: b.MatMul(dy, b.Transpose(q)),
            lambda: b.Gemm(b.Flatten(p, axis=-1), b.Flatten(dy, axis=-1), transA=1),
        )
    if min(rank_of(p), rank_of(q)) < 2:
        raise NotPortable

    def summed(product: Tensor, operand: Tensor) -> Tensor:
        return sum_to(b, product, operand, y.dims and operand.dims and (*y.dims[:-2], *operand.dims[-2:]))

    return (
        lambda: summed(b.MatMul(dy, swap_last_axes(b, q, rank_of(q))), p),
        lambda: summed(b.MatMul(swap_last_axes(b, p, rank_of(p)), dy), q),
    )


@gradient("Gemm")
def gemm(
    b: Builder,
    dy: Tensor,
    y: Tensor,
    p: Tensor,
    q: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Terms:
    def product(left: Tensor, right: Tensor, flip_left: int, flip_right: int) -> Tensor:
        return b.Gemm(left, right, alpha=alpha, transA=flip_left, transB=flip_right)

    return (
        lambda: product(q, dy, transB, 1) if transA else product(dy, q, 0, 1 - transB),
        lambda: product(dy, p, 1, transA) if transB else product(p, dy, 1 - transA, 0),
        c and (lambda: unbroadcast(b, dy if beta == 1 else b.Mul(dy, beta), c, y)),
    )
