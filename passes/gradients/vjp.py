"""Nodes that the lowering differentiates with `jax.vjp` of the forward op's own rule."""

from collections.abc import Callable, Sequence
from typing import Any

from ...graph import Builder, Node, Tensor
from ...graph.ir import SUTURE_DOMAIN


def generic_vjp(b: Builder, node: Node, cotangents: Sequence[Tensor | None], wrt: list[int]) -> list[Tensor]:
    """One node with no body, which only Suture can run."""
    names = [tensor.name for tensor in node.outputs]  # they seed a random op, which must draw the same numbers again
    return b.node("Vjp", [*node.operands, *cotangents], len(wrt), SUTURE_DOMAIN, **_attributes(node, wrt, names))


def fused_vjp(b: Builder, node: Node, dy: Tensor, position: int, body: Callable[..., Tensor]) -> Tensor:
    """The gradient of one input as a local function: other runtimes run its body, and Suture uses `jax.vjp`.

    `body(builder, dy, *inputs, **attrs)` is bound by the terms of `Builder.kernel`.
    """

    def portable(inner: Builder, *formals: Tensor, **_: Any) -> list[Tensor]:
        return [body(inner, formals[-1], *formals[:-1], **node.attrs)]

    dy.dims = node.outputs[0].dims
    (result,) = b.kernel(f"Vjp_{node.op}", portable, [*node.operands, dy], **_attributes(node, [position], ["y"]))
    return result


def _attributes(node: Node, wrt: list[int], outputs: list[str]) -> dict[str, Any]:
    forward = {"forward_op": node.kind, "forward_inputs": len(node.inputs), "forward_outputs": outputs}
    return {**node.attrs, **forward, "wrt": wrt}
