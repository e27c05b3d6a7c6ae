"""What differs between the supported versions of JAX. Nothing outside this package touches its internals."""

import importlib
from collections.abc import Callable
from typing import Any

import jax

JAX_VERSION = jax.__version_info__[:2]
# On a CPU, later versions take several times as long over a product with one row as over one with two.
HAS_FAST_VECTOR_PRODUCTS = JAX_VERSION < (0, 11)
# On a CPU, the YNNPACK kernel for a reduction takes in the ops before it. It then drops a NaN from a maximum, and
# gives garbage for a product or convolution whose second operand is one repeated value.
HAS_FAULTY_REDUCTIONS = JAX_VERSION < (0, 12)
HAS_FLOAT6 = JAX_VERSION >= (0, 12)

_DISABLED_PASSES = "xla_disable_hlo_passes"


def on_stream(function: Callable[..., Any], stream: int) -> Callable[..., Any]:
    """`function` as a call that a GPU runs on a side stream. Such calls must not nest."""
    home = importlib.import_module(
        f"jax.experimental.{'xla_metadata' if JAX_VERSION >= (0, 11) else 'scheduling_groups'}"
    )
    return home.xla_metadata_call(function, _xla_stream_annotation=str(stream), inlineable="false")


def compiler_options(platform: str, deterministic: bool) -> dict[str, Any]:
    """XLA's options for one executable."""
    # Otherwise XLA drops a Cast to a narrower float and back, and the model's rounding with it.
    options: dict[str, Any] = {"xla_allow_excess_precision": False}
    if platform != "gpu":
        if JAX_VERSION < (0, 12):  # these drop an optimization barrier before they fuse and schedule
            options[_DISABLED_PASSES] = "cse_barrier_expander"
        if HAS_FAULTY_REDUCTIONS:  # products and convolutions keep the library's kernels
            options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(
                f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{kind}" for kind in ("DOT", "CONVOLUTION")
            )
        return options
    if deterministic:
        # Without the second, 0.11 finds no deterministic kernel for a plain matrix product.
        options |= {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
    if JAX_VERSION >= (0, 12):
        options["xla_gpu_experimental_parallel_async_compute_limit"] = 8  # the default is two streams
    return options


def compile_lowered(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "opt-barrier" not in str(error) or _DISABLED_PASSES not in options:
            raise
    # A small loop holds a barrier, which the emitter that makes one kernel of such a loop does not know.
    return lowered.compile(options | {_DISABLED_PASSES: f"{options[_DISABLED_PASSES]},small-while-loop-hoisting"})
