"""Matrix products and convolutions with a transpose, scale or activation folded in."""

from collections.abc import Sequence
from typing import Any

from ...builder import Builder
from ...ir import Tensor
from .common import plus, rank_of, scaled
from .registry import refuse, rewrites

# The attributes of each activation, in the order of FusedConv's `activation_params`.
_ACTIVATIONS = {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


@rewrites("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    b: Builder,
    left: Tensor,
    right: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, swap: int, rotate: int) -> Tensor:
        if not (swap or rotate) or rank_of(x) < 2:
            return x
        axes = list(range(rank_of(x)))
        axes = [*axes[1:-1], 0, axes[-1]] if rotate else axes
        return b.Transpose(x, perm=[*axes[:-2], axes[-1], axes[-2]] if swap else axes)

    return scaled(b, b.MatMul(arranged(left, transA, transBatchA), arranged(right, transB, transBatchB)), alpha)


@rewrites("com.microsoft.FusedGemm")
def fused_gemm(b: Builder, *inputs: Tensor | None, activation: str = "", **attrs: Any) -> Tensor:
    settings = {name: attrs.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    return _activate(b, b.Gemm(*inputs, **attrs), activation, [settings[n] for n in _ACTIVATIONS.get(activation, ())])


@rewrites("com.microsoft.FusedConv")
def fused_conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Tensor:
    y = plus(b, b.Conv(x, weight, bias, **attrs), residual)
    return b.Clip(y, *activation_params) if activation == "Clip" else _activate(b, y, activation, activation_params)


def _activate(b: Builder, x: Tensor, activation: str, settings: Sequence[Any]) -> Tensor:
    if not activation:
        return x
    refuse(f"the activation {activation!r}", activation not in _ACTIVATIONS)
    return b.node(activation, [x], **dict(zip(_ACTIVATIONS[activation], settings)))[0]
