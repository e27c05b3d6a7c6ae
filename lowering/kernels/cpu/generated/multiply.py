"""The inner loops of a product: some rows of the left operand, by one panel of weights."""

import functools
import itertools
from collections.abc import Callable

from .....graph.weights.panels import Method, Panels
from . import instructions
from .code import F32, I8, I16, I32, Function, Value, vector

# Sums are gathered for this many columns, and then finished row by row. The spare line keeps rows in different sets.
SUMS_WIDTH = 256
SUMS_STRIDE = 4 * SUMS_WIDTH + 64
# The weights that all rows are multiplied by before the next are read, so that they stay in the nearest cache.
_CHUNK_BYTES = {8: 16 << 10, 16: 32 << 10}
_TILE_HEIGHTS = (6, 4, 2, 1)
# Up to here, decoding the codes for each row costs less than storing them as floats.
_MAX_DIRECT_ROWS = 2
_DIRECT_PREFETCH_BYTES = 4096


@functools.cache
def panel_product(panels: Panels) -> int:
    """The address of `multiply(left, left_stride, rows, panel, steps, sums)`, which overwrites the sums."""
    f = Function("multiply", 6)
    if panels.is_tiled:
        _by_tiles(f, panels)
    elif panels.method is Method.ROUNDED_CODES:
        _from_codes_and_integers(f, panels)
    elif panels.method is Method.CODES:
        with f.when(f.arguments[2] <= _MAX_DIRECT_ROWS):
            _from_codes(f, panels)
            f.leave()
        _by_chunks(f, panels, expands=True)
    else:
        if panels.method is Method.WIDENED_HALVES:
            with f.when(f.arguments[2] > 3 * panels.height):
                _by_chunks(f, panels, expands=True)
                f.leave()
        _by_chunks(f, panels, expands=False)
    return f.compiled()


def _by_chunks(f: Function, panels: Panels, expands: bool) -> None:
    """With `expands`, each chunk is first stored as float32."""
    left, stride, rows, panel, steps, sums = f.arguments
    used = Panels(Method.FLOATS, panels.lanes, columns=panels.columns) if expands else panels
    turns_in_step = panels.step // used.step
    chunk = max(_CHUNK_BYTES[panels.lanes] // (used.step_bytes * turns_in_step), 1)
    floats = f.reserve(chunk * turns_in_step * used.step_bytes if expands else 0)
    tiles = (rows + (panels.height - 1)) // panels.height
    # The next chunk is fetched a little in each turn of each tile, since memory could not keep up with the first.
    pace = (tiles * turns_in_step + (panels.step_bytes - 1)) // (tiles * turns_in_step)
    for first in f.range(0, steps, chunk):
        count, weights = (steps - first).at_most(chunk), panel + first * panels.step_bytes
        if expands:
            for step in f.range(0, count):
                _expand(f, panels, weights + step * panels.step_bytes, floats + step * (4 * panels.step * panels.width))
        ahead = weights + count * panels.step_bytes
        start = left + first * (panels.step * panels.left_type.itemsize)
        run = floats if expands else weights, count * turns_in_step
        f.call(_chunk_product(used), start, stride, rows, *run, sums, (first > 0).choose(-1, 0), ahead, pace)


@functools.cache
def _chunk_product(panels: Panels) -> int:
    f = Function("multiply_chunk", 9)
    left, stride, rows, weights, turns, sums, kept_bits, first_ahead, pace = f.arguments
    lanes, vectors, element = panels.lanes, panels.width // panels.lanes, I32 if panels.is_integer else F32
    fetches = min(panels.step_bytes // 128, 4)
    done = [f.constant(0), first_ahead]
    for height in _TILE_HEIGHTS:
        # Two rows have too few sums to keep the core busy, so the last eight go as four and four.
        spared = (rows % height).equals(2).choose(height, 0) if height == _TILE_HEIGHTS[0] else 0
        with f.carrying(done[0], rows - spared - (height - 1), height, done) as (row, _):
            starts = [left + (row + k) * stride for k in range(height)]
            state = [done[1], *[f.constant(0, vector(element, lanes))] * (height * vectors)]
            with f.carrying(0, turns, 1, state) as (turn, _):
                for k in range(fetches):
                    f.prefetch(state[0] + pace * k // fetches)
                offset = turn * (panels.step * panels.left_type.itemsize)
                totals = _turn(f, panels, [x + offset for x in starts], weights + turn * panels.step_bytes, state[1:])
                state[:] = state[0] + pace, *totals
            for (k, column), total in zip(itertools.product(range(height), range(vectors)), state[1:]):
                address = sums + row * SUMS_STRIDE + (k * SUMS_STRIDE + 4 * lanes * column)
                f.store(address, total + (f.load(address, I32, lanes) & kept_bits.cast("trunc", I32)).view(element))
            done[:] = row + height, state[0]
    return f.compiled()


def _turn(f: Function, panels: Panels, rows: list[Value], weights: Value, totals: list[Value]) -> list[Value]:
    lanes, vectors, method = panels.lanes, panels.width // panels.lanes, panels.method
    add: Callable[[Value, Value, Value], Value] = {
        Method.HALVES: instructions.add_half_products,
        Method.BYTES: instructions.add_byte_products,
        Method.WIDENED_BYTES: instructions.add_word_products,
    }.get(method, lambda total, x, w: x.times_plus(w, total))
    for word in range(panels.step * panels.left_type.itemsize // 4):
        if method is Method.WIDENED_BYTES:
            starts = (weights + 2 * (word * panels.width + lanes * k) for k in range(vectors))
            columns = [f.load(start, I8, 2 * lanes).cast("sext", I16) for start in starts]
        elif method is Method.WIDENED_HALVES:
            columns = [_half(each, word % 2) for each in _words(f, panels, weights, word // 2)]
        else:
            columns = [each.view(F32) if method is Method.FLOATS else each for each in _words(f, panels, weights, word)]
        for k, row in enumerate(rows):
            x = f.load(row + 4 * word, F32 if columns[0].is_float else I32).spread(lanes)
            for position, column in enumerate(columns, k * vectors):
                totals[position] = add(totals[position], x, column)
    return totals


def _words(f: Function, panels: Panels, start: Value, index: Value | int) -> list[Value]:
    """The 32-bit word at this index of each of a panel's columns."""
    row = start + index * (4 * panels.width)
    return [f.load(row + 4 * column, I32, panels.lanes) for column in range(0, panels.width, panels.lanes)]


def _half(pairs: Value, which: int) -> Value:
    return (pairs & -(1 << 16) if which else pairs << 16).view(F32)


def _tables(f: Function, panels: Panels, block: Value) -> tuple[list[Value], list[Value]]:
    """The scales and the zero points."""
    count = panels.block // panels.group
    scales = [each.view(F32) for each in _words(f, panels, block, count)]
    if panels.has_zeros:
        return scales, [each.view(F32) for each in _words(f, panels, block, count + 1)]
    return scales, [f.constant(1 << panels.bits - 1, scales[0].type)] * len(scales)


def _expand(f: Function, panels: Panels, step: Value, floats: Value) -> None:
    tables = _tables(f, panels, step) if panels.bits else None
    for index in f.range(0, panels.step // panels.group):
        row = floats + index * (4 * panels.group * panels.width)
        for (k, words), member in itertools.product(enumerate(_words(f, panels, step, index)), range(panels.group)):
            if tables:
                codes = (words >> member * panels.bits & (1 << panels.bits) - 1).cast("sitofp", F32)
            weights = (codes - tables[1][k]) * tables[0][k] if tables else _half(words, member)
            f.store(row + 4 * (member * panels.width + k * panels.lanes), weights)


def _from_codes(f: Function, panels: Panels) -> None:
    """One row at a time. A code is masked where it lies, so each place in a half word has a sum of its own scale."""
    left, stride, rows, panel, steps, sums = f.arguments
    lanes, bits, places = panels.lanes, panels.bits, 16 // panels.bits
    vectors, zero = panels.width // lanes, f.constant(0, vector(F32, lanes))
    for row in f.range(0, rows):
        with f.carrying(0, steps, 1, [zero] * vectors) as (step, totals):
            block, x = panel + step * panels.step_bytes, left + row * stride + step * (4 * panels.block)
            with f.carrying(0, panels.block // panels.group, 1, [zero] * (vectors * places)) as (index, parts):
                for line in range(0, 4 * panels.width, 64):
                    f.prefetch(block + index * (4 * panels.width) + (_DIRECT_PREFETCH_BYTES + line))
                words = _words(f, panels, block, index)
                for half in range(2):
                    for place in range(places):
                        factor = f.load(x + index * (4 * panels.group) + 4 * (half * places + place), F32)
                        for k, word in enumerate(words):
                            codes = (word & (1 << bits) - 1 << place * bits).cast("sitofp", F32)
                            parts[k * places + place] = codes.times_plus(factor, parts[k * places + place])
                    words = [word >> 16 for word in words]
            runs = (f.load(x + 4 * start, F32, lanes) for start in range(0, panels.block, lanes))
            minus_sum = functools.reduce(Value.__add__, runs).across() * -1
            for k, (scale, offset) in enumerate(zip(*_tables(f, panels, block))):
                total = parts[k * places]
                for place in range(1, places):
                    total = parts[k * places + place].times_plus(0.5 ** (place * bits), total)
                totals[k] = offset.times_plus(minus_sum, total).times_plus(scale, totals[k])
        for k, total in enumerate(totals):
            f.store(sums + row * SUMS_STRIDE + 4 * lanes * k, total)


def _from_codes_and_integers(f: Function, panels: Panels) -> None:
    """Each block is summed in integers, and then scaled and added to the sums in memory."""
    left, stride, rows, panel, steps, sums = f.arguments
    lanes, vectors, pairs = panels.lanes, panels.width // panels.lanes, panels.group // 2
    mask, done = ((1 << panels.bits) - 1) * 0x10001, [f.constant(0)]
    for height in (4, 2, 1):
        with f.carrying(done[0], rows - (height - 1), height, done) as (row, _):
            places = list(itertools.product(range(height), range(vectors)))
            totals = [sums + row * SUMS_STRIDE + (k * SUMS_STRIDE + 4 * lanes * column) for k, column in places]
            for total in totals:
                f.store(total, f.constant(0, vector(F32, lanes)))
            for step in f.range(0, steps):
                block, x = panel + step * panels.step_bytes, left + row * stride + step * (4 * panels.block)
                for line in range(0, panels.step_bytes, 64):
                    f.prefetch(block + (_DIRECT_PREFETCH_BYTES + line))
                zeros = [f.constant(0, vector(I32, lanes))] * len(places)
                with f.carrying(0, panels.block // panels.group, 1, zeros) as (index, parts):
                    words = _words(f, panels, block, index)
                    for pair in range(pairs):
                        codes = [word >> pair * panels.bits & mask for word in words]
                        for n, (k, column) in enumerate(places):
                            factors = f.load(x + k * stride + index * (4 * pairs) + 4 * pair, I32).spread(lanes)
                            parts[n] = instructions.add_word_products(parts[n], factors, codes[column])
                scales, offsets = _tables(f, panels, block)
                for part, total, (k, column) in zip(parts, totals, places):
                    scale, row_sum = (f.load(x + k * stride + (2 * panels.block + at), F32) for at in (0, 4))
                    centred = part.cast("sitofp", F32).times_plus(scale, offsets[column] * (row_sum * -1))
                    f.store(total, centred.times_plus(scales[column], f.load(total, F32, lanes)))
            done[0] = row + height


def _by_tiles(f: Function, panels: Panels) -> None:
    """Rows past the last are multiplied too, up to a multiple of 16. Nobody reads their sums."""
    left, stride, rows, panel, steps, sums = f.arguments
    tiles, size, line = instructions.Tiles(f), instructions.TILE_ROWS, instructions.TILE_ROW_BYTES
    fetches = 8
    pace = f.constant(panels.step_bytes // fetches) // ((rows + (panels.height - 1)) // panels.height)
    for row in f.range(0, rows, panels.height):
        ahead = panel + steps * (panels.step_bytes + row // panels.height * fetches * pace)
        for is_whole in f.either(rows - row > size):
            quarters = list(itertools.product(range(1 + is_whole), range(2)))
            for down, across in quarters:
                tiles.clear(2 * down + across)
            for step in f.range(0, steps):
                for turn, (down, across) in enumerate(quarters):
                    if not across:
                        tiles.load(4 + down, left + (row + size * down) * stride + step * line, stride)
                    if not down:
                        tiles.load(6 + across, panel + step * panels.step_bytes + line * across, f.constant(2 * line))
                    tiles.add_products(2 * down + across, 4 + down, 6 + across, panels.is_integer)
                    for k in range(turn, fetches, len(quarters)):
                        f.prefetch(ahead + (step * fetches + k) * pace)
            for down, across in quarters:
                corner = sums + (row + size * down) * SUMS_STRIDE + line * across
                tiles.store(2 * down + across, corner, f.constant(SUMS_STRIDE))
