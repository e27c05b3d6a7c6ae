"""Fourier transforms and filter banks. The window functions run through ONNX's function bodies."""

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ..registry import lowers
from ..tracing.context import Array
from .numerics import rounds_once


def _as_numbers(x: Array) -> Array:
    """ONNX keeps a real part, or a real and an imaginary part, in the last axis."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis must have size 1 or 2, found {x.shape[-1]}")
    return x[..., 0] if x.shape[-1] == 1 else jax.lax.complex(x[..., 0], x[..., 1])


def _as_parts(numbers: Array) -> Array:
    return jnp.stack([numbers.real, numbers.imag], -1) if jnp.iscomplexobj(numbers) else numbers[..., None]


def _forward(numbers: Array, length: int, axis: int, onesided: int) -> Array:
    if jnp.iscomplexobj(numbers):
        spectrum = jnp.fft.fft(numbers, length, axis)
        return jax.lax.slice_in_dim(spectrum, 0, length // 2 + 1, axis=axis) if onesided else spectrum
    half = jnp.fft.rfft(numbers, length, axis)
    if onesided:
        return half
    mirrored = jnp.flip(jax.lax.slice_in_dim(half, 1, (length + 1) // 2, axis=axis), axis)
    return jnp.concatenate([half, mirrored.conj()], axis)


@lowers("DFT", known=["length", "axis"])
@rounds_once
def dft(x: Array, length: Array = None, axis: Array = None, *, inverse: int = 0, onesided: int = 0) -> Array:
    over = range(x.ndim)[-2 if axis is None else axis.item()]
    whole = 2 * (x.shape[over] - 1) if inverse and onesided else x.shape[over]
    size = whole if length is None else length.item()
    if inverse:
        return _as_parts((jnp.fft.irfft if onesided else jnp.fft.ifft)(_as_numbers(x), size, over))
    return _as_parts(_forward(_as_numbers(x), size, over, onesided))


@lowers("STFT", known=["step", "length"])
@rounds_once
def stft(signal: Array, step: Array, window: Array = None, length: Array = None, *, onesided: int = 1) -> Array:
    numbers = signal if signal.ndim == 2 else _as_numbers(signal)
    size = length.item() if length is not None else signal.shape[1] if window is None else len(window)
    if step.item() < 1 or not 0 < size <= signal.shape[1]:
        raise ValueError(f"frames of {size} with a step of {step.item()} do not fit {signal.shape[1]} samples")
    starts = jnp.arange((signal.shape[1] - size) // step.item() + 1, dtype=np.int32) * step.item()
    frames = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(numbers, start, size, 1), out_axes=1)(starts)
    spectrum = _forward(frames if window is None else frames * window, size, 2, onesided)
    # Exporters write the phase as Atan(imaginary / real), and count on rounding to keep a sounding frame from 0 / 0.
    has_cancelled = (spectrum == 0) & (spectrum != 0).any(axis=2, keepdims=True)
    return _as_parts(spectrum + has_cancelled * jnp.finfo(spectrum.dtype).tiny)


@lowers("MelWeightMatrix", known=["bands", "dft_length", "sample_rate", "low_hertz", "high_hertz"])
def mel_weight_matrix(
    bands: Array,
    dft_length: Array,
    sample_rate: Array,
    low_hertz: Array,
    high_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    low, high = (np.log1p(hertz.item() / 700) for hertz in (low_hertz, high_hertz))
    hertz = 700 * np.expm1(np.linspace(low, high, bands.item() + 2, endpoint=False))
    edges = (dft_length.item() + 1) * hertz // sample_rate.item()
    left, center, right = edges[:-2], edges[1:-1], edges[2:]
    bins = jnp.arange(dft_length.item() // 2 + 1)[:, None]
    widths = jnp.maximum(jnp.where(bins < center, center - left, right - center), 1)
    return jnp.maximum(1 - jnp.abs(bins - center) / widths, 0).astype(dtypes.from_onnx(output_datatype))
