"""Which of XLA's slow GPU compile steps earn their time for one executable."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import subjaxprs

from ...graph.traits import FEW_ROWS
from ...lowering import Target


def tuning_options(equations: Sequence[Any], target: Target, trains: bool) -> dict[str, Any]:
    """Timing candidate kernels can make a compile four times as long."""
    if target.platform != "gpu":
        return {}
    products = [each for each in equations if each.primitive.name == "dot_general"]
    if products and not trains and _rows(max(products, key=_work)) <= FEW_ROWS:
        return {}
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
    # cuBLAS's own first choice is good in 16 bits only. An untuned convolution can be hundreds of times slower.
    has_convolution = any(each.primitive.name == "conv_general_dilated" for each in equations)
    if not has_convolution and (not products or max(products, key=_work).invars[0].aval.dtype.itemsize == 2):
        options["xla_gpu_autotune_level"] = 0
    return options


def equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def _depth(product: Any) -> int:
    (contracted, _), _ = product.params["dimension_numbers"]
    return math.prod(product.invars[0].aval.shape[axis] for axis in contracted)


def _work(product: Any) -> int:
    return product.outvars[0].aval.size * _depth(product)


def _rows(product: Any) -> int:
    return min(operand.aval.size for operand in product.invars) // max(_depth(product), 1)
