"""Nodes that the lowering differentiates with `jax.vjp` of the forward op's own rule."""

from collections.abc import Callable, Sequence
from typing import Any

from ...graph import Builder, Graph, Node, Tensor
from ...graph.ir import SUTURE_DOMAIN
from .activity import dependencies
from .values import cast_like, widened


def generic_vjp(b: Builder, node: Node, cotangents: Sequence[Tensor | None], wrt: list[int]) -> list[Tensor]:
    """One node with no body, which only Suture can run. Its inputs are the node's dependencies, then cotangents."""
    # Output names seed a random op, which must draw the same numbers again. So subgraphs are copied names and all.
    attrs = _attributes(node, wrt, [tensor.name for tensor in node.outputs])
    attrs |= {name: value.copy() for name, value in attrs.items() if isinstance(value, Graph)}
    inputs: list[Tensor | None] = [tensor if tensor.name else None for tensor in dependencies(node)]
    attrs["forward_reads"] = len(inputs)
    return b.node("Vjp", [*inputs, *cotangents], len(wrt), SUTURE_DOMAIN, **attrs)


def fused_vjp(
    b: Builder, node: Node, dy: Tensor, position: int, body: Callable[..., Tensor], *, wide: bool = False
) -> Tensor:
    """The gradient of one input as a local function: other runtimes run its body, and Suture uses `jax.vjp`.

    `body(builder, dy, *inputs, **attrs)` is bound by the terms of `Builder.kernel`. With `wide`, an op whose only float
    input is this one sums half-precision terms in float32.
    """

    def portable(inner: Builder, *formals: Tensor, **_: Any) -> list[Tensor]:
        return [body(inner, formals[-1], *formals[:-1], **node.attrs)]

    dy.dims = node.outputs[0].dims
    inputs = [None if tensor is None or _is_placeholder(node, tensor) else tensor for tensor in node.operands]
    operand = inputs[position] = node.inputs[position]
    if wide:
        dy, inputs[position] = widened(b, dy), widened(b, operand)
    (result,) = b.kernel(f"Vjp_{node.op}", portable, [*inputs, dy], **_attributes(node, [position], ["y"]))
    result.dtype = dy.dtype
    return result if inputs[position] is operand else cast_like(b, result, operand)


def _is_placeholder(node: Node, tensor: Tensor) -> bool:
    return node.kind == "Resize" and tensor.dims == (0,)  # old opsets could not omit `roi` and `scales`


def _attributes(node: Node, wrt: list[int], outputs: list[str]) -> dict[str, Any]:
    # The forward node may be a Vjp itself, whose own description moves one level down.
    own = {f"forward_{k}" if k.startswith("forward_") else k: value for k, value in node.attrs.items()}
    own["forward_op"] = node.kind
    if node.domain == SUTURE_DOMAIN:
        own["forward_function"] = node.op
    return own | {"forward_inputs": len(node.inputs), "forward_outputs": outputs, "forward_wrt": wrt}
