"""Recognises by their values the tensors that come from a formula. Each test first reads only a few elements."""

import numpy as np

from ..ir import Constant

_MASKED_OUT = -100
_SAMPLE = 4096
_ROWS = 8


def leading(tensor: Constant, count: int, start: int = 0) -> np.ndarray:
    """Up to `count` elements in a row. The tensor's other pages are not touched."""
    positions = np.arange(start, min(start + count, tensor.weight.size))
    return np.frombuffer(tensor.weight.elements(positions), tensor.dtype).astype(np.float64)


def is_uniform(tensor: Constant) -> bool:
    """Whether it is one value repeated, as a fresh bias or scale is."""
    head = leading(tensor, _SAMPLE)
    return head.size > 0 and bool((head == head[0]).all()) and bool((tensor.values == tensor.values.flat[0]).all())


def is_zero(tensor: Constant) -> bool:
    return is_uniform(tensor) and not leading(tensor, 1).any()


def is_mask(tensor: Constant, multiplies: bool) -> bool:
    def is_on(values: np.ndarray) -> np.ndarray:
        return (values <= _MASKED_OUT) | (multiplies & (values == 1))

    def is_two_valued(values: np.ndarray) -> bool:
        return bool(((values == 0) | is_on(values)).all())

    if not is_two_valued(leading(tensor, _SAMPLE)) or not is_two_valued(values := tensor.values):
        return False
    return bool(is_on(values).any() and (values == 0).any())


def is_sinusoid(tensor: Constant) -> bool:
    """Whether each row holds sines and cosines of its position."""
    sizes = [size for size in tensor.shape if size != 1]
    if len(sizes) < 2 or not tensor.weight.size:
        return False
    rows = leading(tensor, _ROWS * sizes[-1]).reshape(-1, sizes[-1])
    tolerance = 1e-4 if tensor.dtype.itemsize > 2 else 2e-2
    rows = rows[rows.any(axis=1)] if len(rows) > 4 and rows[-1].any() else rows  # a padding or class row is zero
    if (
        not 0.5 < np.abs(rows).max() <= 1 + tolerance
        or np.isin(rows, (-1, 0, 1)).all()
        or np.ptp(rows, axis=0).max() == 0
    ):
        return False
    if np.allclose(np.square(rows).mean(axis=1), 0.5, rtol=0, atol=tolerance):  # each sine has its cosine
        return True
    # Each column of any sinusoid obeys x[n - 1] + x[n + 1] = c x[n].
    inner, outer = rows[1:-1], rows[:-2] + rows[2:]
    factor = (inner * outer).sum(axis=0) / np.maximum(np.square(inner).sum(axis=0), 1e-30)
    return len(inner) > 1 and np.allclose(outer, factor * inner, rtol=0, atol=tolerance)


def is_window(vector: Constant) -> bool:
    """Whether it rises to its middle and falls again in the same way."""
    if not 2 * _ROWS <= vector.weight.size <= _SAMPLE:
        return False
    values = leading(vector, _SAMPLE)
    is_symmetric = any(np.allclose(part, part[::-1], atol=1e-6) for part in (values, values[1:]))
    return bool(is_symmetric and 0 <= values[0] < values[len(values) // 2] / 2)


def is_filter_bank(tensor: Constant) -> bool:
    """Whether it is a matrix of bands: nothing negative, and mostly zero."""
    if sum(size > 1 for size in tensor.shape) != 2 or (leading(tensor, _SAMPLE) < 0).any():
        return False
    values = tensor.values
    return bool((values >= 0).all() and values.size / 3 <= (values == 0).sum() < values.size)


def is_fourier_basis(tensor: Constant) -> bool:
    """Whether its filters are windowed waves, each one frequency above the last."""
    length = max(tensor.shape[1:], default=0)
    if length < 2 * _ROWS or tensor.shape[0] < _ROWS or tensor.weight.size != tensor.shape[0] * length:
        return False
    filters = leading(tensor, _ROWS * length).reshape(_ROWS, length)
    if not np.isfinite(filters).all():
        return False
    peaks = np.abs(np.fft.rfft(filters)).argmax(axis=1)
    return bool((peaks[3:] == np.arange(3, _ROWS)).all())  # a window blurs the lowest


def repeats_for_each_example(tensor: Constant, batch: int | None) -> bool:
    """Whether it holds the same values once for each example of a fixed batch."""
    first = next((size for size in tensor.shape[:-1] if size != 1), 1)
    if not batch or batch < 2 or first % batch or not tensor.weight.size:
        return False
    share = tensor.weight.size // batch
    if (leading(tensor, min(share, _SAMPLE)) != leading(tensor, min(share, _SAMPLE), share)).any():
        return False
    examples = tensor.values.reshape(batch, -1)
    return bool((examples == examples[0]).all())
