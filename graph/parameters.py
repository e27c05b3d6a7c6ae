"""Which initializers are parameters, which are constants of the architecture, and how users name them."""

import fnmatch
from collections.abc import Iterable, Sequence

import numpy as np

from . import dtypes
from .errors import OptionError, suggestion
from .ir import Constant, Model, Tensor

_MAX_SHAPE_SIZE = 64

# Operands that configure an op rather than being learned.
_SETTINGS = {
    "BatchNormalization": (3, 4),
    "Clip": (1, 2),
    "DequantizeLinear": (1, 2),
    "Dropout": (1,),
    "Pad": (2,),
    "Pow": (1,),
    "QuantizeLinear": (1, 2),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "Upsample": (1,),
}


def shape_constants(model: Model) -> set[Constant]:
    """The initializers that spell out shapes, axes and indices. Only these may be folded or compiled in."""
    inputs = set(model.graph.inputs)
    return {
        tensor
        for tensor in model.initializers.values()
        if tensor.dtype == np.int64 and tensor.weight.size <= _MAX_SHAPE_SIZE and tensor not in inputs
    }


def parameters(model: Model) -> list[Constant]:
    """The initializers that training changes by default."""
    return [
        tensor
        for tensor in model.initializers.values()
        if dtypes.is_float(tensor.dtype) and tensor.shape and not _is_setting(tensor)
    ]


def _is_setting(tensor: Tensor) -> bool:
    return bool(tensor.outputs) and all(
        position in _SETTINGS.get(node.kind, ())
        for node in tensor.outputs
        for position, operand in enumerate(node.inputs)
        if operand is tensor
    )


def select(model: Model, patterns: str | Iterable[str], *, inputs: bool = False) -> list[Tensor]:
    """The tensors that `patterns` name, in the order of the patterns and then of the file.

    An exact name wins, and may name any initializer. A glob matches parameters. With `inputs`, both also match float
    inputs, except that "*" always means the parameters.
    """
    named: dict[str, Tensor] = {**model.initializers}
    learned: Sequence[Tensor] = parameters(model)
    globbed = list(learned)
    if inputs:
        named |= {tensor.name: tensor for tensor in model.required_inputs}
        globbed += [tensor for tensor in model.required_inputs if dtypes.is_float(tensor.dtype)]
    selected: list[Tensor] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if pattern in named:
            matches = [named[pattern]]
        else:
            candidates = learned if pattern == "*" else globbed
            matches = [tensor for tensor in candidates if fnmatch.fnmatchcase(tensor.name, pattern)]
        if not matches:
            kinds = "parameter or input" if inputs else "parameter"
            raise OptionError(f"no {kinds} matches {pattern!r}.{suggestion(pattern, named)}")
        selected += matches
    return list(dict.fromkeys(selected))
