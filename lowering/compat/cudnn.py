"""cuDNN's attention, over [batch, length, heads, size]."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .internals import private, probe


def hidden(dtype: np.dtype) -> float:
    """The term that hides a key. cuDNN goes wrong when it subtracts two that are much lower."""
    return -(2.0**15) if dtype == np.float16 else -(2.0**41)


def attention(
    q: Any,
    k: Any,
    v: Any,
    table: Any = None,
    *,
    scale: float,
    lengths: Any = None,
    causal: bool = False,
    window: int | None = None,
) -> Any:
    """`table` is a boolean mask or a term for the scores, which takes the place of `lengths`, `causal` and `window`."""
    if table is not None:
        term = jnp.where(table, 0, hidden(q.dtype)).astype(q.dtype) if table.dtype == bool else table
        if (y := _without_gradient_of_table(q, k, v, term, scale)) is not None:
            return y
    tables = {"mask" if table is not None and table.dtype == bool else "bias": table}
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        **tables,
        scale=scale,
        is_causal=causal,
        key_value_seq_lengths=lengths,
        local_window_size=window and (window - 1, 0),
        implementation="cudnn",
    )


@probe(otherwise=None)
def _without_gradient_of_table(q: Any, k: Any, v: Any, term: Any, scale: float) -> Any:
    """The public function has cuDNN compute that gradient, in two more kernels, unless a new JAX is given booleans."""
    module, unused = private("cudnn.fused_attention_stablehlo"), jnp.zeros(0, q.dtype)
    return module._dot_product_attention(
        q,
        k,
        v,
        term,
        *[unused] * 6,
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(True, False),
        mask_type=module.MaskType.NO_MASK,
        layout=module.AttentionLayout.BTNH.value,
        sliding_window_length=None,
        cudnn_version=module.check_cudnn_version(),
        return_residual=False,
    )
