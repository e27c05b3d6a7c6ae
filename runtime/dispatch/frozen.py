"""The weights of a model in training that stay as they are."""

from collections.abc import Collection

from ...lowering import Program
from ..weights.prepared import Arguments
from .dispatcher import Dispatcher
from .executor import Executor


class FrozenWeights:
    """Puts each on the devices once, when a program first needs it. `variable` names the others."""

    def __init__(self, executor: Executor, variable: Collection[str]) -> None:
        self._executor, self._variable = executor, variable
        self._held: dict[Program, Arguments] = {}

    def of(self, dispatcher: Dispatcher, program: Program) -> Arguments:
        """A tuned program holds no values, and takes those of the one that it came from."""
        owner = program if program.weights and program.weights[0].weight.has_values else dispatcher.forward
        if owner not in self._held:
            handles = {t.name: t.weight for t in owner.weights if t.name not in self._variable}
            self._held[owner] = self._executor.hold(handles, next(iter(self._held.values()), None))
        return self._held[owner]
