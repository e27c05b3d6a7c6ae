"""Matrix products."""

import functools
import string
from collections import Counter

from ....graph import Builder, Tensor
from ....graph.attention import swap_last_axes
from ..broadcasting import sum_to, unbroadcast
from ..registry import Terms, generic_gradient, gradient
from .common import positions_along, rank_of, reshape_like

_GEMM_TAKES_ANY_RANK = 29

generic_gradient("Det")
generic_gradient("DFT", operands=[0])
generic_gradient("STFT", operands=[0, 2])


@gradient("MatMul")
def matmul(b: Builder, dy: Tensor, y: Tensor, p: Tensor, q: Tensor) -> Terms:
    if q.rank == 2:
        # One product over all rows, rather than a batch of them that is then summed.
        return (
            lambda: b.MatMul(dy, b.Transpose(q)),
            lambda: b.Gemm(b.Flatten(p, axis=-1), b.Flatten(dy, axis=-1), transA=1),
        )
    if min(p.rank or 0, q.rank or 0) < 2:
        return _matmul_of_any_rank(b, dy, p, q)

    def summed(product: Tensor, operand: Tensor) -> Tensor:
        return sum_to(b, product, operand, y.dims and operand.dims and (*y.dims[:-2], *operand.dims[-2:]))

    return (
        lambda: summed(b.MatMul(dy, swap_last_axes(b, q, rank_of(q))), p),
        lambda: summed(b.MatMul(swap_last_axes(b, p, rank_of(p)), dy), q),
    )


def _matmul_of_any_rank(b: Builder, dy: Tensor, p: Tensor, q: Tensor) -> Terms:
    """Makes a vector on the left a row, and one on the right a column, without knowing which are vectors."""

    def missing(tensor: Tensor) -> Tensor:
        return b.Expand(b.constant(1), b.Max(b.Sub(2, b.Shape(b.Shape(tensor))), 0))

    def transposed(tensor: Tensor) -> Tensor:
        return b.Einsum(tensor, equation="...ij->...ji")

    left = b.Reshape(p, b.Concat(missing(p), b.Shape(p), axis=0), allowzero=1)
    right = b.Reshape(q, b.Concat(b.Shape(q), missing(q), axis=0), allowzero=1)
    batch = b.Slice(
        b.Shape(dy), [0], b.Add(b.Shape(b.Shape(dy)), b.Sub(b.Add(b.Size(missing(p)), b.Size(missing(q))), 2))
    )
    shape = b.Concat(batch, b.Shape(left, start=-2, end=-1), b.Shape(right, start=-1), axis=0)
    matrices = b.Reshape(dy, shape, allowzero=1)
    return (
        lambda: reshape_like(b, sum_to(b, b.MatMul(matrices, transposed(right)), left, None), p),
        lambda: reshape_like(b, sum_to(b, b.MatMul(transposed(left), matrices), right, None), q),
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

    of_c = c and (lambda: unbroadcast(b, dy if beta == 1 else b.Mul(dy, beta), c, y))
    if p.rank == 2 or b.model.opsets[""] < _GEMM_TAKES_ANY_RANK:
        return (
            lambda: product(q, dy, transB, 1) if transA else product(dy, q, 0, 1 - transB),
            lambda: product(dy, p, 1, transA) if transB else product(p, dy, 1 - transA, 0),
            of_c,
        )

    def flipped(tensor: Tensor) -> Tensor:
        return swap_last_axes(b, tensor, rank_of(p)) if transA and rank_of(p) > 1 else tensor

    rows, cotangents = b.Flatten(flipped(p), axis=-1), b.Flatten(dy, axis=-1)
    return (
        lambda: flipped(product(dy, q, 0, 1 - transB)),
        lambda: product(cotangents, rows, 1, 0) if transB else product(rows, cotangents, 1, 0),
        of_c,
    )


@gradient("Einsum")
def einsum(b: Builder, dy: Tensor, y: Tensor, *operands: Tensor, equation: str) -> Terms:
    subscripts, result = _spelled_out(equation, operands)

    def term(position: int) -> Tensor:
        x, letters = operands[position], subscripts[position]
        others = [k for k in range(len(operands)) if k != position]
        given = [result, *(subscripts[k] for k in others)]
        # An axis that only this operand has was summed over, and a repeated one was read along the diagonal.
        absent = [k for k, letter in enumerate(letters) if letter in letters[:k] or letter not in "".join(given)]
        kept = "".join(letter for k, letter in enumerate(letters) if k not in absent)
        value = b.Einsum(dy, *(operands[k] for k in others), equation=f"{','.join(given)}->{kept}")
        value = b.Expand(b.Unsqueeze(value, absent) if absent else value, b.shape(x))
        for axis, letter in enumerate(letters):
            if (first := letters.index(letter)) < axis:
                rows, columns = (
                    b.Reshape(positions_along(b, x, k), [-1, *[1] * (len(letters) - k - 1)]) for k in (first, axis)
                )
                value = b.Where(b.Equal(rows, columns), value, 0)
        may_stretch = x.dims is None or any(not isinstance(size, int) or size == 1 for size in x.dims)
        return sum_to(b, value, x, None) if may_stretch else value

    return [functools.partial(term, position) for position in range(len(operands))]


def _spelled_out(equation: str, operands: tuple[Tensor, ...]) -> tuple[list[str], str]:
    """The subscripts of the operands and of the result, with letters for the ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter, n in Counter(left).items() if n == 1 and letter.isalpha()))
    hidden = [rank_of(x) - len(text) + 3 if "..." in text else 0 for x, text in zip(operands, subscripts)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    spelled = [text.replace("...", spare[len(spare) - count :]) for text, count in zip(subscripts, hidden)]
    return spelled, result.replace("...", spare)
