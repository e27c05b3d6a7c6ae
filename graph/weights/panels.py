"""A matrix in the order that a generated CPU kernel reads it: panels of a few columns, each running down all rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import ml_dtypes
import numpy as np

from ..processor import Processor
from .memory import aligned_bytes

MAX_BLOCK = 128
MIN_BLOCK = 16
# A kernel copies a few rows of its left operand to its thread's own memory, which bounds their length.
MAX_ROWS_BYTES = 1 << 20
# Attention packs one head's keys and values there too.
MAX_KEYS, MAX_HEAD_SIZE, MAX_KEYS_SIZE = 2048, 256, 1 << 17
HALVES_MARK = 0x7FC0BF16  # a NaN
# The most weights of a column that a sliding kernel takes.
MAX_TAPS = 4096
TABLE_END = 16  # the entries that follow those of the columns in a `ColumnTable`
_UNROLLED_GROUPS = 4


class Method(StrEnum):
    """How a kernel multiplies."""

    FLOATS = "floats"
    WIDENED_HALVES = "widened-halves"  # bfloat16 weights, in float32 arithmetic
    HALVES = "halves"
    HALF_TILES = "half-tiles"
    WIDENED_BYTES = "widened-bytes"  # in 16-bit arithmetic, which is exact
    BYTES = "bytes"
    BYTE_TILES = "byte-tiles"
    CODES = "codes"  # of 4 or 8 bits, with a scale for each block, in float32 arithmetic
    ROUNDED_CODES = "rounded-codes"  # the same, by 16-bit integers that have a scale for each block too
    TAPS = "taps"  # a window slides over a few channels, in float32 arithmetic
    MAXIMA = "maxima"  # the same with no weights, for a pool


# For each method: the weights' type, how many of a column lie together, and the type of the left operand.
_OPERANDS = {
    Method.FLOATS: (np.float32, 1, np.float32),
    Method.WIDENED_HALVES: (ml_dtypes.bfloat16, 2, np.float32),
    Method.HALVES: (ml_dtypes.bfloat16, 2, ml_dtypes.bfloat16),
    Method.HALF_TILES: (ml_dtypes.bfloat16, 2, ml_dtypes.bfloat16),
    Method.WIDENED_BYTES: (np.int8, 2, np.int16),
    Method.BYTES: (np.int8, 4, np.uint8),
    Method.BYTE_TILES: (np.int8, 4, np.uint8),
    Method.CODES: (np.uint32, 1, np.float32),
    Method.ROUNDED_CODES: (np.uint32, 1, np.float32),
    Method.TAPS: (np.float32, 1, np.float32),
    Method.MAXIMA: (np.float32, 1, np.float32),
}


@dataclass(frozen=True)
class Panels:
    """A layout. In a panel, each column's next `group` of weights follows that of the column before.

    Attributes:
        bits: The size of a code.
        block: How many codes of a column share a scale. Each block is followed by its scales, and its zero points.
        has_zeros: Whether zero points are stored. If not, they are the middle of the codes' range.
        may_be_halves: Whether float32 weights that are all exact in bfloat16 are stored as `halves` would store them.
            The rest of the buffer is then never touched, but for `HALVES_MARK` at its end.
        columns: The width of a panel, if it is less than the usual one.
    """

    method: Method
    lanes: int
    bits: int = 0
    block: int = 0
    has_zeros: bool = False
    may_be_halves: bool = False
    columns: int = 0

    @classmethod
    def of_halves(cls, processor: Processor) -> Panels:
        native = Method.HALF_TILES if processor.has_tiles else Method.HALVES
        return cls(native if processor.has_bfloat16 else Method.WIDENED_HALVES, processor.lanes)

    @classmethod
    def of_bytes(cls, processor: Processor) -> Panels:
        vectors = Method.BYTES if processor.has_byte_products else Method.WIDENED_BYTES
        return cls(Method.BYTE_TILES if processor.has_tiles else vectors, processor.lanes)

    @property
    def halves(self) -> Panels:
        return Panels(Method.WIDENED_HALVES, self.lanes, columns=self.columns)

    @property
    def slides(self) -> bool:
        return self.method in (Method.TAPS, Method.MAXIMA)

    @property
    def is_tiled(self) -> bool:
        return self.method in (Method.HALF_TILES, Method.BYTE_TILES)

    @property
    def is_integer(self) -> bool:
        return _OPERANDS[self.method][0] == np.int8

    @property
    def left_type(self) -> np.dtype:
        return np.dtype(_OPERANDS[self.method][2])

    @property
    def group(self) -> int:
        return 32 // self.bits if self.bits else _OPERANDS[self.method][1]

    @property
    def width(self) -> int:
        return self.columns or (32 if self.is_tiled else 64 if self.lanes == 16 else 16)

    @property
    def height(self) -> int:
        """How many rows of the left operand a kernel multiplies at once."""
        if self.slides:
            return 7 if self.width <= 8 or self.lanes == 16 else 5
        return 32 if self.is_tiled else 4 if self.method is Method.ROUNDED_CODES else 6

    @property
    def step(self) -> int:
        """How many weights of a column one turn of a kernel's loop takes."""
        return self.block or self.group * (16 if self.is_tiled else 1 if self.slides else _UNROLLED_GROUPS)

    @property
    def step_bytes(self) -> int:
        if self.block:
            return 4 * self.width * (self.block // self.group + 1 + self.has_zeros)
        return self.step * self.width * np.dtype(_OPERANDS[self.method][0]).itemsize

    def steps(self, depth: int) -> int:
        return -(-depth // self.step)

    def row_bytes(self, depth: int) -> int:
        """The room for one row of the left operand: an odd number of cache lines, the last of them spare."""
        return 64 * (-(-self.steps(depth) * self.step * self.left_type.itemsize // 64) + 1 | 1)

    def takes(self, depth: int) -> bool:
        return self.height * self.row_bytes(depth) <= MAX_ROWS_BYTES

    def takes_window(self, spans: Sequence[int], stride: int, channels: int) -> bool:
        """Whether a sliding kernel has room for a few such windows side by side, over a group's channels."""
        pixels = math.prod(spans[:-1]) * (spans[-1] + self.height * stride)
        return pixels * (4 * channels + 128) <= MAX_ROWS_BYTES and math.prod(spans) * channels <= MAX_TAPS

    def reads_in_place(self, dtype: np.dtype, depth: int) -> bool:
        """Whether such rows need no copy. Tiles read past the last row, and the others past the depth."""
        step = self.halves.step if self.may_be_halves else self.step
        return not (self.is_tiled or self.bits) and dtype == self.left_type and depth % step == 0

    def fitted(self, columns: int) -> Panels:
        """With panels half as wide, where a quarter or more of the usual ones would be empty."""
        half = self.width // 2
        is_wasteful = half > self.lanes and not self.columns and columns <= 3 * half and -columns % self.width >= half
        return replace(self, columns=half) if is_wasteful else self

    def takes_head(self, keys: int, size: int) -> bool:
        padded = math.prod(-(-length // self.width) * self.width for length in (keys, size))
        return keys <= MAX_KEYS and size <= MAX_HEAD_SIZE and padded <= MAX_KEYS_SIZE

    def shape(self, depth: int, columns: int) -> tuple[int, int]:
        """That of the bytes which hold such a matrix."""
        return -(-columns // self.width), self.steps(depth) * self.step_bytes

    def arranged(self, matrix: np.ndarray) -> np.ndarray:
        """The bytes for a [depth, columns] matrix, which is rounded to the method's type."""
        shape = self.shape(*matrix.shape)
        packed = aligned_bytes(shape[0] * shape[1])
        last_word = packed.view(np.uint32)[-1:]
        if self.may_be_halves and len(matrix) > self.step and _are_halves(matrix[:1]) and _are_halves(matrix):
            self.halves._fill(packed, matrix)
            last_word[:] = HALVES_MARK
        else:
            self._fill(packed, matrix)
            last_word += self.may_be_halves and last_word == HALVES_MARK
        return packed.reshape(shape)

    def _fill(self, packed: np.ndarray, matrix: np.ndarray) -> None:
        count, size = self.shape(*matrix.shape)
        groups = packed[: count * size].view(_OPERANDS[self.method][0]).reshape(count, -1, self.width, self.group)
        matrix = _padded(matrix, groups.shape[1] * self.group, count * self.width)
        for member in range(self.group):  # NumPy copies slowly along a short last axis
            with np.errstate(over="ignore", invalid="ignore"):
                groups[..., member] = self._by_panel(matrix[member :: self.group])

    def arranged_codes(self, codes: np.ndarray, tables: list[np.ndarray]) -> np.ndarray:
        """The bytes for [columns, bytes] of codes, the first in the lowest bits, and their [columns, blocks] tables."""
        columns, blocks = tables[0].shape
        shape, count = self.shape(blocks * self.block, columns), self.block // self.group
        packed = aligned_bytes(shape[0] * shape[1]).reshape(shape)
        words = packed.view(np.uint32).reshape(shape[0], blocks, -1, self.width)
        codes = np.ascontiguousarray(_padded(codes, shape[0] * self.width, 4 * count * blocks)).view(np.uint32)
        words[:, :, :count] = self._by_panel(codes.T).reshape(shape[0], blocks, count, -1)
        for position, table in enumerate(tables, count):
            words.view(np.float32)[:, :, position] = self._by_panel(_padded(table, len(codes), blocks).T)
        return packed

    def _by_panel(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(len(matrix), -1, self.width).swapaxes(0, 1)


def _are_halves(floats: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(floats.view(np.uint32), None) & 0xFFFF


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    if matrix.shape == (rows, columns):
        return matrix
    return np.pad(matrix, [(0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])])
