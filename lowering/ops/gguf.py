"""DequantizePacked: weights in the block formats of GGUF files. A decoder maps rows of bytes to rows of values."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import dtypes
from ...graph.errors import UnsupportedError, abridged
from ..registry import lowers
from ..tracing.context import Array, current

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def _number(x: Array, start: int, dtype: type = jnp.float16) -> Array:
    field = x[:, start : start + np.dtype(dtype).itemsize]
    return jax.lax.bitcast_convert_type(field, dtype).astype(jnp.float32)[:, None]


def _planes(x: Array, bits: int, width: int) -> Array:
    """The bit fields of `x`. Each run of `width` bytes gives all its lowest fields, then all the next ones."""
    runs = x.astype(jnp.int32).reshape(len(x), -1, 1, width)
    return jax.lax.collapse(runs >> np.arange(0, 8, bits, dtype=np.int32)[:, None] & 2**bits - 1, 1)


def _scaled(scales: Array, codes: Array, offsets: Array = None) -> Array:
    """`codes` in as many equal runs as there are `scales`, each times its scale and less its offset."""
    values = scales[..., None] * codes.astype(jnp.float32).reshape(*scales.shape, -1)
    return values if offsets is None else values - offsets[..., None]


def _five_bits(x: Array) -> Array:
    return _planes(x[:, 4:], 4, 16) | _planes(x[:, :4], 1, 1) << 4


def _q2_k(x: Array) -> Array:
    return _scaled(_number(x, 80) * (x[:, :16] & 15), _planes(x[:, 16:80], 2, 32), _number(x, 82) * (x[:, :16] >> 4))


def _q3_k(x: Array) -> Array:
    scales = (_planes(x[:, 96:104], 4, 8) | _planes(x[:, 104:108], 2, 4) << 4) - 32
    return _scaled(_number(x, 108) * scales, (_planes(x[:, 32:96], 2, 32) | _planes(x[:, :32], 1, 32) << 2) - 4)


def _with_six_bit_scales(x: Array, codes: Array) -> Array:
    shared = _planes(x[:, 12:16], 4, 4)
    scales, offsets = (
        jnp.concatenate([own & 63, low | own >> 6 << 4], 1)
        for own, low in ((x[:, 4:8], shared[:, :4]), (x[:, 8:12], shared[:, 4:]))
    )
    return _scaled(_number(x, 0) * scales, codes, _number(x, 2) * offsets)


def _q6_k(x: Array) -> Array:
    codes = (_planes(x[:, :128], 4, 64) | _planes(x[:, 128:192], 2, 32) << 4) - 32
    return _scaled(_number(x, 208) * x[:, 192:208].view(jnp.int8), codes)


def _iq4_xs(x: Array) -> Array:
    scales = (_planes(x[:, 4:8], 4, 1) | _planes(x[:, 2:4], 2, 1) << 4) - 32
    return _scaled(_number(x, 0) * scales, jnp.take(_NONLINEAR, _planes(x[:, 8:], 4, 16)))


def _tq1_0(x: Array) -> Array:
    runs = ((x[:, :32], 5), (x[:, 32:48], 5), (x[:, 48:52], 4))
    digits = [(run.astype(jnp.int32) * 3**place & 255) * 3 >> 8 for run, places in runs for place in range(places)]
    return _number(x, 52) * (jnp.concatenate(digits, 1) - 1)


def _doubled_float4(codes: Array) -> Array:
    return jnp.take(np.array([0, 1, 2, 3, 4, 6, 8, 12], np.float32), codes & 7) * (1 - (codes >> 3) * 2)


def _mxfp4(x: Array) -> Array:
    return jnp.ldexp(_doubled_float4(_planes(x[:, 1:], 4, 16)), x[:, :1].astype(jnp.int32) - 128)


def _nvfp4(x: Array) -> Array:
    exponent, mantissa = (x[:, :4] >> 3 & 15).astype(jnp.int32), (x[:, :4] & 7).astype(jnp.float32)
    scales = jnp.ldexp(mantissa + 8 * (exponent > 0), jnp.maximum(exponent, 1) - 11)
    return _scaled(jnp.where(x[:, :4] == 127, 0, scales), _doubled_float4(_planes(x[:, 4:], 4, 8)))


# The values and bytes in a block, and the decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Array], Array]]] = {
    "gguf:q1_0": (128, 18, lambda x: _number(x, 0) * (_planes(x[:, 2:], 1, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda x: _number(x, 0) * (_planes(x[:, 2:], 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda x: _number(x, 0) * (_planes(x[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda x: _number(x, 0) * _planes(x[:, 4:], 4, 16) + _number(x, 2)),
    "gguf:q5_0": (32, 22, lambda x: _number(x, 0) * (_five_bits(x[:, 2:]) - 16)),
    "gguf:q5_1": (32, 24, lambda x: _number(x, 0) * _five_bits(x[:, 4:]) + _number(x, 2)),
    "gguf:q8_0": (32, 34, lambda x: _number(x, 0) * x[:, 2:].view(jnp.int8)),
    "gguf:q8_1": (32, 36, lambda x: _number(x, 0) * x[:, 4:].view(jnp.int8)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda x: _with_six_bit_scales(x, _planes(x[:, 16:], 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda x: _with_six_bit_scales(x, _planes(x[:, 48:], 4, 32) | _planes(x[:, 16:48], 1, 32) << 4),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda x: _number(x, 0, jnp.float32) * x[:, 4:260].view(jnp.int8)),
    "gguf:iq4_nl": (32, 18, lambda x: _number(x, 0) * jnp.take(_NONLINEAR, _planes(x[:, 2:], 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda x: _number(x, 64) * (_planes(x[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@lowers("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: list[int], output_dtype: int = 1) -> Array:
    if format not in FORMATS:
        raise UnsupportedError(f"{current().node.label} has the format {format!r}; expected {abridged(FORMATS, 20)}")
    values, size, decode = FORMATS[format]
    blocks, dtype = math.prod(shape) // values, dtypes.from_onnx(output_dtype)
    if shape[-1] % values or x.shape != (blocks * size,):
        raise ValueError(f"{format} holds {values} values in each {size} bytes, which does not give the shape {shape}")
    return decode(x.reshape(blocks, size)).reshape(shape).astype(dtype) if blocks else jnp.zeros(shape, dtype)
