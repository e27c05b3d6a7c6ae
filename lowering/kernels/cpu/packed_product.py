"""The products that the PackProducts and RoundProducts passes emit, and the packing of their weights."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ....graph import dtypes
from ....graph.epilogue import from_text
from ....graph.weights.panels import TABLE_END, Method, Panels
from ...ops.linear import finish_gemm
from ...ops.windows import Window
from ...registry import lower, lowers
from ...tracing.context import Array

_MIN_ROUNDED_SIDE = 16


@lowers("suture.PackedProduct")
def packed_product(
    *operands: Array,
    method: str,
    layout: list[Any],
    columns: int,
    to: int,
    epilogue: str = "[]",
    terms: int = 0,
    tiled: int = 0,
    alone: int = 0,
    group: int = 1,
    **geometry: Any,
) -> Array:
    """With a `kernel_shape` it is a convolution or a pool of one or two axes, with the channels last.
    `tiled` asks for Winograd's method, and the weights are then transformed. `alone` keeps it to one thread.

    The operands are the left one, any weights, for integers the left's zero point and any `ColumnTable`, and the
    epilogue's `terms`.
    """
    from .generated.product import product
    from .generated.sliding import slide

    panels, own = Panels(Method(method), *layout), len(operands) - terms

    @jax.custom_batching.custom_vmap
    def multiply(*arrays: Array) -> Array:
        windows, rows = _windows(arrays[0].shape, **geometry)
        result = jax.ShapeDtypeStruct((*rows, columns), dtypes.from_onnx(to))
        work = arrays[:own], arrays[own:], from_text(epilogue), result
        if panels.slides:
            return slide(panels, windows, group, *work, bool(alone))
        return product(panels, windows, *work, bool(tiled), bool(alone))

    @multiply.def_vmap
    def as_more_rows(calls: int, is_mapped: list[bool], *arrays: Array) -> tuple[Array, bool]:
        stacked = [x if mapped else jax.lax.broadcast(x, [calls]) for x, mapped in zip(arrays, is_mapped)]
        if any(is_mapped[1:own]):
            pick = lambda k: [x[k] if mapped else x for x, mapped in zip(arrays, is_mapped)]  # noqa: E731
            return jax.lax.map(lambda k: multiply(*pick(k)), np.arange(calls)), True
        rows = _windows(stacked[0].shape[1:], **geometry)[1]
        shape, others = (calls, math.prod(rows), columns), list(arrays[own:])
        for k, (term, mapped) in enumerate(zip(stacked[own:], is_mapped[own:])):
            if mapped or others[k].size > columns:
                others[k] = jnp.broadcast_to(term.reshape(calls, -1, min(term.size // calls, columns)), shape)
        x = jax.lax.collapse(stacked[0], 0, 2) if geometry else stacked[0]
        return multiply(x, *arrays[1:own], *others).reshape(calls, *rows, columns), True

    return multiply(*operands)


@lowers("suture.RoundedProduct")
def rounded_product(a: Array, b: Array, c: Array = None, *, kind: str, method: str, lanes: int, **attrs: Any) -> Array:
    """A MatMul or Gemm that rounds its operands to bfloat16, if it has a matrix large enough to gain from that."""
    from .generated.packing import packed, transposed
    from .generated.product import product

    panels, is_transposed = Panels(Method(method), lanes), bool(attrs.get("transB"))
    rows = a.mT if attrs.get("transA") and a.ndim > 1 else a
    depth, columns = (b.shape[::-1] if is_transposed else b.shape) if b.ndim == 2 else (0, 0)
    is_large = min(depth, columns, a.size // max(depth, 1)) >= _MIN_ROUNDED_SIDE
    if not is_large or a.dtype != np.float32 or rows.shape[-1] != depth or not panels.takes(depth):
        return lower(kind, a, b, *([] if c is None else [c]), **attrs)
    result = jax.ShapeDtypeStruct((*rows.shape[:-1], columns), np.float32)
    rows = transposed(a, b) if attrs.get("transA") and a.ndim == 2 else rows
    y = product(panels, _windows(rows.shape)[0], [rows, packed(panels, b, is_transposed, rows)], (), (), result)
    return finish_gemm(y, c, attrs.get("alpha", 1.0), attrs.get("beta", 1.0))


def _windows(
    shape: Sequence[int], kernel_shape: Sequence[int] = (), ceil_mode: int = 0, **geometry: Any
) -> tuple[Any, tuple[int, ...]]:
    """The rows of the left operand, and the result's axes that they run along."""
    from .generated.gather import Windows

    if not kernel_shape:
        return Windows(1, rows := math.prod(shape[:-1]), shape[-1], 1, rows), tuple(shape[:-1])
    window, ones = Window.over(shape[1:-1], kernel_shape, **geometry), [1] * (2 - len(kernel_shape))
    window = window.rounded_up(shape[1:-1]) if ceil_mode else window
    counts, starts = window.output_sizes(shape[1:-1]), [0] * len(ones) + [low for low, _ in window.padding]
    sizes = (size for each in (shape[1:], counts, window.shape, window.strides) for size in (*ones, *each))
    return Windows(*sizes, *starts, *ones, *window.dilations), (shape[0], *counts)


@lowers("suture.PackMatrix")
def pack_matrix(xp: Any, matrix: np.ndarray, *, panels: Panels) -> np.ndarray:
    return panels.arranged(_signed(matrix) if panels.is_integer else matrix)


@lowers("suture.ColumnTable")
def column_table(xp: Any, matrix: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    """What zero points add to an integer product: each column's sum about its zero point, and that point.

    Its end tells whether any point is not zero, and is long enough for a vector to run on into it.
    """
    zeros = np.broadcast_to(_signed(zeros).ravel(), matrix.shape[1]).astype(np.int32)
    sums = _signed(matrix).sum(0, np.int32) - len(matrix) * zeros
    return np.concatenate([sums, zeros, np.full(TABLE_END, zeros.any(), np.int32)])


@lowers("suture.CentreMatrix")
def centre_matrix(xp: Any, matrix: np.ndarray, zeros: np.ndarray) -> np.ndarray:
    return matrix.astype(np.float32) - zeros.ravel()


@lowers("suture.ChannelsLastConvInteger")
def channels_last_conv_integer(x: Array, *others: Array, **attrs: Any) -> Array:
    """For the few that are not packed."""
    return jnp.moveaxis(lower("ConvInteger", jnp.moveaxis(x, -1, 1), *others, **attrs), 1, -1)


def _signed(values: np.ndarray) -> np.ndarray:
    return (values ^ 128).view(np.int8) if values.dtype == np.uint8 else values


@lowers("suture.PackCodes")
def pack_codes(
    xp: Any, codes: np.ndarray, *tables: np.ndarray, panels: Panels, depth: int, block: int, is_packed: bool
) -> np.ndarray:
    """`codes` has a row for each column. The scales and any zero points have an entry for each `block` of it."""
    blocks = np.arange(panels.steps(depth)) * panels.block // block
    spread = (np.broadcast_to(table.astype(np.float32), (len(codes), blocks[-1] + 1)) for table in tables)
    scales, *zeros = (table if block == panels.block else table[:, blocks] for table in spread)
    if codes.dtype.name.startswith("int"):
        middle = 1 << panels.bits - 1
        codes, zeros = codes.astype(np.uint8) + np.uint8(middle) & 2 * middle - 1, [each + middle for each in zeros]
    if panels.bits == 4 and not is_packed:
        codes = np.pad(codes[:, :depth].astype(np.uint8), [(0, 0), (0, depth % 2)])
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return panels.arranged_codes(codes[:, : len(blocks) * panels.block * panels.bits // 8], [scales, *zeros])
