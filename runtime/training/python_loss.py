"""A loss written in Python, as one node of the graph."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph import Builder, Constant, Model, Tensor, Variable, dtypes
from ...graph.errors import InputError, OptionError, SutureError
from ...graph.ir import SUTURE_DOMAIN
from ...lowering import Target, lowers
from ...lowering.compat.internals import pruned
from ...lowering.tracing.context import Array, Trace, known, random_key, tracing
from ...passes.gradients.registry import generic_gradient
from ..dispatch.inputs import as_array
from .criteria import Arrays, Probe

KIND = f"{SUTURE_DOMAIN}.PythonLoss"


@dataclass(eq=False)
class _Call:
    """The loss as a function of its node's operands. For an array whose values it ignores, that is the shape."""

    criterion: "PythonCriterion"
    structure: Any
    unread_dtypes: list[np.dtype | None]

    def __call__(self, operands: tuple[Array, ...]) -> Array:
        leaves = [
            jnp.asarray(operand) if dtype is None else jnp.zeros(known(operand).tolist(), dtype)
            for operand, dtype in zip(operands, self.unread_dtypes)
        ]
        return self.criterion.evaluate(*jax.tree.unflatten(self.structure, leaves))


# A node's attributes must fit in a file, so it names its function by a number.
_CALLS: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


@lowers(KIND)
def _python_loss(*operands: Array, handle: int, interpreter: Any) -> Array:
    """It takes the interpreter so that shapes arrive as known values."""
    return _CALLS[handle](operands)


generic_gradient(KIND)


class PythonCriterion:
    """Calls `function(outputs, labels)`, with `parameters` if there are any, and `inputs=` and `key=` on request."""

    def __init__(self, function: Callable[..., Any], parameters: Mapping[str, Any], model: Model) -> None:
        self._function = function
        self._keywords = {"inputs", "key"}.intersection(inspect.signature(function).parameters)
        self._inputs = {tensor.name for tensor in model.required_inputs}
        self._calls: list[_Call] = []
        taken = Builder(model).names
        self.parameters: Sequence[Constant] = [
            Constant(name, _initial_values(name, value)) for name, value in parameters.items()
        ]
        if clashes := [name for name in parameters if name in taken]:
            raise OptionError(f"loss_parameters: the model already uses the name {clashes[0]!r}")
        try:
            inspect.signature(function).bind(*[None] * (3 if parameters else 2), **dict.fromkeys(self._keywords))
        except TypeError as error:
            expected = "(outputs, labels, parameters)" if parameters else "(outputs, labels)"
            raise OptionError(f"the loss function must take {expected}: {error}") from None

    def separate(self, inputs: Arrays, labels: Any) -> tuple[Arrays, Any]:
        if labels is None and "labels" in inputs and "labels" not in self._inputs:
            inputs, labels = {name: value for name, value in inputs.items() if name != "labels"}, inputs["labels"]
        return inputs, jax.tree.map(as_array, labels, is_leaf=_is_list_of_numbers)

    def form(self, labels: Any) -> Hashable:
        leaves, structure = jax.tree.flatten(labels)
        return structure, *(leaf.dtype for leaf in leaves)

    def build(self, b: Builder, inputs: Arrays, labels: Any, probe: Probe) -> tuple[Tensor, list[Tensor]]:
        """The node reads only what the function does, so that a weight which it ignores has no gradient at all."""
        graph = b.model.graph
        outputs, own = probe(), {tensor.name: tensor.copy() for tensor in self.parameters}
        fed = jax.tree.map(lambda leaf: Variable(b.names.fresh("labels"), np.dtype(leaf.dtype)), labels)
        shown = {t.name: t for t in graph.inputs if "inputs" in self._keywords and t.name in inputs}
        tensors = ({t.name: t for t in graph.outputs if t.name in outputs}, fed, own, shown)
        examples = (outputs, labels, own, {name: inputs[name] for name in shown})
        types, structure = jax.tree.flatten(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples))
        with tracing(Trace(Target(), np.zeros(2, np.uint32))) as trace:
            trace.node.outputs = [Variable("loss")]
            traced = jax.make_jaxpr(lambda *leaves: self.evaluate(*jax.tree.unflatten(structure, leaves)))(*types)
        _, is_read = pruned(traced, [True])
        self._calls.append(call := _Call(self, structure, [None if r else t.dtype for r, t in zip(is_read, types)]))
        _CALLS[handle := next(_HANDLES)] = call
        graph.inputs += jax.tree.leaves(fed)
        graph.initializers += own.values()
        operands = [tensor if read else b.Shape(tensor) for tensor, read in zip(jax.tree.leaves(tensors), is_read)]
        (loss,) = b.node("PythonLoss", operands, domain=SUTURE_DOMAIN, handle=handle)
        loss.dtype = traced.out_avals[0].dtype
        return loss, jax.tree.leaves(fed)

    def evaluate(self, outputs: Arrays, labels: Any, parameters: Arrays, inputs: Arrays) -> Array:
        extras = {name: inputs if name == "inputs" else random_key() for name in self._keywords}
        try:
            loss = self._function(outputs, labels, *([parameters] if parameters else []), **extras)
        except SutureError:
            raise
        except (AssertionError, IndexError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"the loss function failed on the outputs {_described(outputs)} and the labels {_described(labels)}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if not dtypes.is_float(getattr(loss, "dtype", None)):
            raise OptionError(f"the loss function must return a float array; found {_described(loss)}")
        is_double = any(value.dtype == np.float64 for value in jax.tree.leaves(outputs))
        return jnp.mean(loss.astype(np.float64 if is_double else np.float32))

    def check_shapes(self, inputs: Arrays, labels: Any, probe: Probe, *, thorough: bool) -> None:
        """Only the function knows what it expects."""

    def check_values(self, labels: Any, probe: Probe) -> None:
        """As for their shapes."""

    def count(self, b: Builder, loss: Tensor) -> Tensor | None:
        return None


def _initial_values(name: str, value: Any) -> np.ndarray:
    """NumPy makes float64 unless told otherwise, so that type is not taken as a wish."""
    array = np.asarray(value)
    if not dtypes.is_float(array.dtype):
        raise OptionError(f"loss_parameters must map names to float arrays; {name!r} is {array.dtype}")
    return array.astype(np.float32)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, int | float) or _is_list_of_numbers(x) for x in value)


def _described(values: Any) -> str:
    return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x), values))
