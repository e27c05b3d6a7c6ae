"""Adds reverse-mode gradients to a model, as ONNX nodes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import Builder, Model, Tensor, Variable, dtypes, infer_types, normalize, prune
from ..graph.errors import GradientError, suggestion
from ..graph.functions import inline_functions
from ..graph.parameters import select
from .base import Pass
from .gradients import Backward
from .gradients.registry import RULES


@dataclass
class Gradient(Pass):
    """Adds the output `<name>_grad` for each tensor in `wrt`. The forward outputs stay.

    Args:
        of: The tensor to differentiate; by default the model's only output. Unless it is a scalar, the input
            `<of>_grad` is added for its cotangent.
        wrt: Inputs and initializers, by exact name or glob. "*" is every parameter.

    Example:
        Gradient(of="logits", wrt=["classifier.*", "pixel_values"])
    """

    of: str | Sequence[str] | None = None
    wrt: str | Sequence[str] = "*"

    not_after = {  # noqa: RUF012
        "share-initializers": "two parameters that start equal would be merged and get one gradient",
        "assign-streams": "the backward nodes would have no stream",
    }

    def apply(self, model: Model) -> None:
        inline_functions(model, keep=lambda kernel: kernel in RULES)
        normalize(model)
        infer_types(model)
        targets, sources = self._targets(model), select(model, self.wrt, inputs=True)
        for tensor in (*targets, *sources):
            if not dtypes.is_float(tensor.dtype):
                raise GradientError(f"{tensor.name!r} is {tensor.dtype or 'of unknown type'}, which has no gradient")
        b = Builder(model)
        seeds = {target: _seed(b, target) for target in targets}
        gradients = Backward(b).run(model.graph.nodes, seeds, sources)
        for source in sources:
            gradient = gradients.get(source) or b.Expand(b.like(0, source), b.shape(source))
            output = _gradient_variable(b, source)
            b.Identity(gradient)
            b.nodes[-1].outputs = [output]
            model.graph.outputs.append(output)
        model.graph.nodes += b.nodes
        prune(model)

    def _targets(self, model: Model) -> list[Tensor]:
        outputs = model.graph.outputs
        if self.of is None:
            if len(outputs) != 1:
                raise GradientError(
                    f"say which output to differentiate with of=; there are {[t.name for t in outputs]}"
                )
            return outputs[:]
        tensors = {tensor.name: tensor for tensor in model.graph.defined()}
        names = [self.of] if isinstance(self.of, str) else self.of
        for name in names:
            if name not in tensors:
                hint = suggestion(name, tensors) or f" Its outputs are {[tensor.name for tensor in outputs]}."
                raise GradientError(f"the model has no tensor {name!r}.{hint}")
        return [tensors[name] for name in dict.fromkeys(names)]


def _seed(b: Builder, target: Tensor) -> Tensor:
    if target.rank == 0:
        return b.like(1, target)
    cotangent = _gradient_variable(b, target)
    b.model.graph.inputs.append(cotangent)
    return cotangent


def _gradient_variable(b: Builder, tensor: Tensor) -> Variable:
    name = f"{tensor.name}_grad"
    if name in b.names:
        raise GradientError(f"the gradient of {tensor.name!r} needs the name {name!r}, which the model already uses")
    shape = tensor.shape
    if tensor.producer is not None and tensor.dims is not None:
        # A declared size may be stale, and a session would hold the cotangent to it.
        declared = shape or (None,) * len(tensor.dims)
        shape = tuple(
            proved if isinstance(proved, int) else size if isinstance(size, str) else None
            for proved, size in zip(tensor.dims, declared)
        )
    return Variable(b.names.fresh(name), tensor.dtype, shape)
