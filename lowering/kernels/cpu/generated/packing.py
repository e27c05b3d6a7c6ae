"""Packs a float32 matrix into panels during a call, for one that is computed or trained."""

import functools
from typing import Any

import jax

from .....graph.weights.panels import Method, Panels
from .code import I16, I32, Function, Value, vector
from .gather import gather_floats
from .threads import Kernel, launch, threads_for

SQUARE = 256
_STRIP = 64
_INTERLEAVED = (0, 4, 1, 5), (2, 6, 3, 7)


def packed(panels: Panels, matrix: Any, is_transposed: bool, after: Any) -> Any:
    """What `panels.arranged` gives, but for arbitrary values in the columns past the last.

    It waits for the array `after`. XLA would otherwise pack every weight at the start of a step, and hold them all.
    """
    depth, columns = matrix.shape[::-1] if is_transposed else matrix.shape
    down, across = -(-depth // SQUARE), -(-columns // SQUARE)
    sizes, result = [matrix.shape[1], depth, columns, across], jax.ShapeDtypeStruct(panels.shape(depth, columns), "u1")
    work = down * across, threads_for(matrix.size / 2)
    return launch(_pack, (panels, is_transposed), [after, matrix], result, sizes, *work)


def _pack(f: Kernel, variant: tuple[Panels, bool]) -> None:
    *sizes, across = f.sizes
    for task in f.tasks():
        f.call(square_packer(*variant), *f.buffers[1:], *sizes, task // across * SQUARE, task % across * SQUARE)


@functools.cache
def square_packer(panels: Panels, is_transposed: bool) -> int:
    """The address of `pack(matrix, to, pitch, depth, columns, top, left)`, which does one `SQUARE` of the matrix."""
    f = Function("pack", 7)
    matrix, to, pitch, depth, columns, top, left = f.arguments
    rows, stride = f.reserve(panels.width * panels.row_bytes(SQUARE)), panels.row_bytes(SQUARE)
    room = (depth + (panels.step - 1)) // panels.step * panels.step
    height, width = (depth - top).at_most(SQUARE), (columns - left).at_most(SQUARE)

    def place(row: Value, column: Value) -> Value:
        """The address of the word that starts with this element."""
        word = (column // panels.width * room + row) // panels.group * panels.width + column % panels.width
        return to + 4 * word

    if is_transposed:
        length = (room - top).at_most(SQUARE)
        for first in f.range(left, left + width, panels.width):
            count = (columns - first).at_most(panels.width)
            gather_floats(f, panels, matrix + 4 * (first * pitch + top), pitch, count, height, rows, stride, length)
            _turn(f, rows, stride, panels.width, length // panels.group, place(top, first), 4 * panels.width)
        return f.compiled()
    element, size = (I32, 4) if panels.method is Method.FLOATS else (I16, 2)
    for first in f.range(top, top + height, panels.width):
        count = (depth - first).at_most(panels.width)
        gather_floats(f, panels, matrix + 4 * (first * pitch + left), pitch, count, width, rows, stride, width)
        for row in f.range(0, (room - first).at_most(panels.width), panels.group):
            for column in f.range(0, width, panels.lanes):
                words = f.constant(0, vector(I32, panels.lanes))
                for member in range(panels.group):
                    values = f.load(rows + (row + member) * stride + column * size, element, panels.lanes)
                    words |= (row + member < count).choose(values.cast("zext", I32) << 16 * member, 0)
                f.store(place(first + row, left + column), words)
    return f.compiled()


def transposed(matrix: Any, after: Any) -> Any:
    """Of float32, once `after` is computed. XLA's own loop is several times slower."""
    if matrix.shape[0] % 4 or matrix.shape[1] % 4:
        return matrix.T
    result, tasks = jax.ShapeDtypeStruct(matrix.shape[::-1], matrix.dtype), -(-matrix.shape[1] // _STRIP)
    return launch(_transpose, None, [after, matrix], result, matrix.shape, tasks, threads_for(matrix.size / 2))


def _transpose(f: Kernel, _: None) -> None:
    (matrix, to), (rows, columns) = f.buffers[1:], f.sizes
    for task in f.tasks():
        left = task * _STRIP
        for top in f.range(0, rows, _STRIP):
            sizes = (rows - top).at_most(_STRIP), (columns - left).at_most(_STRIP)
            _turn(f, matrix + 4 * (top * columns + left), 4 * columns, *sizes, to + 4 * (left * rows + top), 4 * rows)


def _turn(f: Function, rows: Value, stride: Any, count: Any, words: Value, to: Value, new_stride: Any) -> None:
    """Makes each row a column, in squares of four 32-bit words."""
    for word in f.range(0, words, 4):
        for first in f.range(0, count, 4):
            square = [f.load(rows + (first + k) * stride + 4 * word, I32, 4) for k in range(4)]
            for _ in range(2):
                square = [square[k].shuffled(order, square[k + 2]) for k in range(2) for order in _INTERLEAVED]
            for k, line in enumerate(square):
                f.store(to + (word + k) * new_stride + 4 * first, line)
