"""Calls a model on weights that another library owns and trains, and pulls that library's cotangents back."""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph import Model, dtypes
from ...lowering import Program
from ...lowering.specialize.padding.arrays import RealPart
from ...passes import Pipeline
from ...passes.gradients.cotangents import COTANGENT, GRADIENT, pull_back
from ..dispatch.call import Arrays, Call
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.executor import Executor
from ..dispatch.frozen import FrozenWeights
from ..dispatch.inputs import as_array, check_inputs
from .halves import Halves


@dataclass
class Forward:
    """A forward pass that has been launched.

    Attributes:
        real_parts: For each padded output, where its real elements are. Its cotangent is padded alike, and the gradient
            of a padded input at the end of each axis.
        backward: Takes the cotangents by output, and gives the gradients by name.
    """

    outputs: dict[str, Any]
    real_parts: Mapping[str, RealPart]
    backward: Callable[[Arrays], Arrays]


class Differentiable:
    """A model, for one choice of what gets a gradient.

    Args:
        variable: The initializers whose values come with each call.
        wrt: Those of them, and the inputs, that want a gradient.
        plain: The outputs that are never differentiated.

    Attributes:
        of: The outputs that take a cotangent.
    """

    def __init__(
        self, model: Model, executor: Executor, variable: Collection[str], wrt: Sequence[str], plain: Collection[str]
    ) -> None:
        self._executor, self._declared = executor, model.graph.inputs
        self.outputs = [tensor.name for tensor in model.graph.outputs]
        self.of = [t.name for t in model.graph.outputs if dtypes.is_float(t.dtype) and t.name not in plain]
        present = {tensor.name for tensor in (*model.graph.inputs, *model.graph.initializers)}
        finish = Pipeline()
        if self.of and (wrt := [name for name in wrt if name in present]):
            weigh, gradient = pull_back(self.of, wrt)
            unreached = gradient.unreached(Pipeline([weigh]).run(model))
            if wrt := [name for name in wrt if name not in unreached]:
                finish = Pipeline(pull_back(self.of, wrt))
        self.of = self.of if finish.passes else []
        self._dispatcher = Dispatcher(model, executor, finish, variable, pads_cotangents=True)
        self._frozen, self.is_random = FrozenWeights(executor, variable), self._dispatcher.forward.is_random
        self._halves: weakref.WeakKeyDictionary[Program, Halves] = weakref.WeakKeyDictionary()

    def forward(self, inputs: Arrays, weights: Arrays, key: np.ndarray, fence: Any = None) -> Forward:
        """`fence` is an array that is ready only once the `weights` are."""
        executor, call = self._executor, self._dispatcher.call(inputs := check_inputs(self._declared, inputs))
        if not call.is_static or call.program.schedule.is_too_long:
            executor.wait_for(fence)
            outputs = self._run(self._dispatcher.forward, inputs, weights, key)
            return Forward(outputs, {}, functools.partial(self._again, inputs, weights, key))
        program, frozen = call.program, self._frozen.of(self._dispatcher, call.program)
        feed, is_checked = executor.stage(call)
        with frozen.stored.in_use() as stored:
            arrays = {**frozen.read_by(program, stored), **weights}
            names = itertools.chain(*(getattr(t.weight, "sources", ()) for t in program.prepared))
            read = {name: arrays[name] for name in (*(t.name for t in program.weights), *names) if name in arrays}
            given = {**read, **feed}, key
            if (halves := self._halves.get(program)) is None:
                halves = self._halves[program] = Halves(program, executor.compiler.target, given, self.outputs)
            (outputs, verdicts, residuals), _ = executor.launch(
                (program, "forward"), lambda given, fence: (halves.forward(given), fence), given, fence
            )
        if verdicts.table is not None and not is_checked:
            executor.review(verdicts)

        def backward(cotangents: Arrays) -> Arrays:
            found = executor.launch((program, "backward"), halves.backward, given, residuals, _named(cotangents))
            return _gradients(found)

        return Forward(outputs, call.real_parts() if call.real_parts else {}, backward)

    def _again(self, inputs: Arrays, weights: Arrays, key: np.ndarray, cotangents: Arrays) -> Arrays:
        """Where a shape depends on data, the backward pass repeats the forward one."""
        return _gradients(self._run(self._dispatcher.general, {**inputs, **_named(cotangents)}, weights, key))

    def _run(self, program: Program, feed: Arrays, weights: Arrays, key: np.ndarray) -> dict[str, Any]:
        return self._executor.run(Call(program, feed), self._frozen.of(self._dispatcher, program), key, weights)


def _named(cotangents: Arrays) -> dict[str, Any]:
    return {name + COTANGENT: as_array(value) for name, value in cotangents.items()}


def _gradients(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removesuffix(GRADIENT): value for name, value in outputs.items() if name.endswith(GRADIENT)}
