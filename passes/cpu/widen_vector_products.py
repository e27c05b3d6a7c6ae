"""Gives a product of one row and a large matrix a second row, for XLA's CPU kernels."""

import math
from dataclasses import dataclass

import numpy as np

from ...graph import Builder, Model, Node, Tensor, rewrite
from ...graph.traits import is_projection, is_static, sizes
from ..pipeline.base import Pass

_MIN_MATRIX_SIZE = 1 << 16


@dataclass
class WidenVectorProducts(Pass):
    """Adds a row of zeros to the vector of each large float32 vector-matrix product with static shapes.

    Newer versions of XLA have a fast CPU kernel only for two rows or more. Reading the matrix bounds such a product,
    so the second row costs little. These products are nearly all the work of decoding a token.
    """

    def apply(self, model: Model) -> None:
        rewrite(model, _widen)


def _widen(b: Builder, node: Node) -> Tensor | None:
    if not is_static(node) or not is_projection(node):
        return None
    vector, matrix, *bias = node.operands
    assert vector is not None and matrix is not None
    is_one_row = math.prod(sizes(vector)[:-1]) == 1
    if not is_one_row or matrix.dtype != np.float32 or math.prod(sizes(matrix)) < _MIN_MATRIX_SIZE:
        return None
    rows = b.Pad(b.Reshape(vector, [1, -1]), [0, 0, 1, 0])
    (product,) = b.node(node.op, [rows, matrix, *bias], **node.attrs)
    return b.Reshape(b.Slice(product, [0], [1]), list(sizes(node.outputs[0])))
