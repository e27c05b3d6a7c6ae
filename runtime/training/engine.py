"""Keeps the state of a run on its devices, and runs batches through it."""

import contextlib
import functools
import logging
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph.errors import InputError
from ...lowering import Program
from ...lowering.tracing.context import Array, NeedsSteps, NeedsValue
from ...lowering.tracing.program import Verdicts
from ..compile.compiler import Compiler, signature
from ..dispatch.execution import execute, mark_known
from ..dispatch.tuning import Tuner
from ..sharding import Placement
from ..weights.prepared import with_prepared
from ..weights.store import READING_THREADS
from .criteria import Arrays
from .network import master_values
from .objective import Objective
from .recipe import Recipe
from .update import Measured, State, blend, full_gradients

Part = tuple[Arrays, Any]
Seed = tuple[int, int]
_BALLAST = np.zeros(4096, np.float32)

logger = logging.getLogger("suture")


class Engine:
    """Runs a step as one executable where it can, and otherwise as `measure` and `apply`.

    Attributes:
        state: Its buffers are donated to each step. To keep any of them, call `lend` first.
        gradients: Those of the last update, or None. They are donated too.
        shardings: Where each array of the state lies.
    """

    def __init__(self, recipe: Recipe, compiler: Compiler, placement: Placement) -> None:
        self.recipe = recipe
        self.placement = placement
        self._compiler = compiler
        self._chores = Compiler(compiler.device, compiler.target, borrows=False)
        self._frozen: dict[Program, Any] = {}
        self._pads = placement.mesh is None and not compiler.deterministic  # whether ragged batches share executables
        self._checked: set[Hashable] = set()
        self._lent: set[str] = set()
        self.shardings = self._state_shardings()
        with ThreadPoolExecutor(READING_THREADS) as pool:
            values = zip(recipe.trained, pool.map(master_values, recipe.trained))
            parameters = {t.name: placement.own(array, placement.of(t.name)) for t, array in values}
        statistics = {t.name: placement.place(t.values, placement.of()) for t in recipe.network.statistics}
        self.state: State = self._chore("start", recipe.initial_state, self.shardings, parameters, statistics, donate=1)
        self.gradients: dict[str, Array] | None = None

    def _state_shardings(self) -> State:
        """Whatever the optimizer keeps in the shape of a parameter lies where that parameter does."""
        abstract = self.recipe.abstract_state()

        def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
            names = (
                key.key for key in path if isinstance(key, jax.tree_util.DictKey) and key.key in abstract.parameters
            )
            return self.placement.of(next((n for n in names if abstract.parameters[n].shape == leaf.shape), None))

        return jax.tree.map_with_path(sharding, abstract)

    def _call(self, key: Hashable, function: Any, shardings: Any, *arguments: Any, donate: int) -> Any:
        """`function(*arguments)`, laid out as `shardings`. The first `donate` arguments are used up."""

        def placed(*values: Any) -> Any:
            return self.placement.constrain(function(*values), shardings)

        return self._compiler.call(key, placed, *arguments, donate=range(donate))

    def _chore(self, key: Hashable, function: Any, shardings: Any, *arguments: Any, donate: int = 0) -> Any:
        """Like `_call`, but it is not counted or dumped, and goes on in the background, as while a step compiles."""

        # XLA runs a program with next to no arithmetic on the caller's thread, however much memory it fills.
        def placed(*values: Any) -> Any:
            return self.placement.constrain(function(*values[:-1]), shardings), values[-1] + 1

        return self._chores.call(key, placed, *arguments, _BALLAST, donate=range(donate))[0]

    def lend(self, field: str) -> Any:
        """A field of the state, or "gradients", which the next step will then leave alone."""
        self._lent.add(field)
        value = (self.gradients or {}) if field == "gradients" else getattr(self.state, field)
        return jax.tree.map(lambda leaf: leaf, value)  # new containers

    def _reclaim(self) -> None:
        """Replaces the buffers that have been lent with ones that may be donated."""
        if "gradients" in self._lent:
            self.gradients = None
        for field in sorted(self._lent - {"gradients"}):
            copy = functools.partial(jax.tree.map, jnp.copy)
            own = self._chore(("copy", field), copy, getattr(self.shardings, field), getattr(self.state, field))
            self.state = replace(self.state, **{field: own})
        self._lent.clear()

    def step(self, part: Part, seed: Seed) -> tuple[Array, Array] | None:
        """A whole step in one executable. Returns the loss and `update`'s report, or None if the graph must be cut."""
        with self._checking_labels(part):
            result = self._step(part, seed)
        if result is None:
            return None
        result[2].raise_if_failed()
        return result[:2]

    def _step(self, part: Part, seed: Seed) -> tuple[Array, Array, Verdicts] | None:
        objective, program, feed = self._prepare(part, training=True)
        if objective.is_cut or program.schedule.untraced or program.schedule.is_too_long:
            return None
        self._reclaim()
        kept = self.shardings.parameters if self.recipe.keeps_gradients else {}
        if not kept:
            spare = {}
        elif self.gradients is None:
            zeros = functools.partial(jax.tree.map, jnp.zeros_like)
            spare = self._chore("spare", zeros, self.shardings.parameters, self.state.parameters)
        else:
            spare = self.gradients
        feed = mark_known(program, {name: value for name, value in feed.items() if name != objective.scale})
        whole = self.placement.of()
        with self._frozen_weights(objective.tuner, program).in_use() as frozen:
            try:
                self.state, self.gradients, loss, report, verdicts = self._call(
                    (program, signature(feed)),
                    functools.partial(self.recipe.step, objective, program),
                    (self.shardings, kept, whole, whole, whole),
                    *(self.state, spare, with_prepared(program, frozen), feed, _key(seed, 0)),
                    donate=2,
                )
            except (NeedsValue, NeedsSteps):
                logger.info("a shape depends on data, so the step runs as several executables")
                objective.is_cut = True
                return None
        return loss, report, verdicts

    def measure(self, parts: list[Part], seed: Seed, statistics: Arrays, *, training: bool) -> tuple[Measured, int]:
        """The mean loss and gradients over `parts`, and the number of terms in that mean."""
        total: tuple[Measured, int] | None = None
        for index, part in enumerate(parts):
            with self._checking_labels(part):
                objective, program, feed = self._prepare(part, training=training)
                outputs = self._execute(objective.tuner, program, feed, _key(seed, index), statistics)
            measured = objective.measured(outputs)
            if self.placement.mesh is not None:  # XLA has laid the results out as it liked
                measured = jax.tree.map(self.placement.place, measured, self.layout(measured))
            total = self.merge(total, (measured, self.recipe.criterion.count(*part)))
            statistics = {**statistics, **total[0].statistics}
        assert total is not None
        return total

    def merge(self, first: tuple[Measured, int] | None, second: tuple[Measured, int]) -> tuple[Measured, int]:
        """The weighted mean, written over `first`. A batch whose labels are all ignored has no loss, and no weight."""
        if first is None or not first[1]:
            return second
        if not second[1]:
            return first
        count, share = first[1] + second[1], np.float64(second[1] / (first[1] + second[1]))
        key = ("blend", signature(first[0], second[0]))
        return self._call(key, blend, self.layout(second[0]), first[0], second[0], share, donate=1), count

    def apply(self, measured: Measured) -> Array:
        """Updates the state from gradients that `measure` gave. Returns `update`'s report."""
        self._reclaim()
        self.gradients = None
        self.state, self.gradients, report = self._call(
            ("update", signature(measured)),
            self.recipe.apply,
            (self.shardings, self.shardings.parameters, self.placement.of()),
            *(self.state, measured.gradients, replace(measured, gradients={})),
            donate=2,
        )
        return report

    def unscaled(self, measured: Measured) -> dict[str, Array]:
        key = ("unscale", signature(measured))
        return self._chore(key, full_gradients, self.shardings.parameters, self.state, measured)

    def layout(self, measured: Measured) -> Measured:
        whole = self.placement.of()
        gradients = {name: self.placement.of(name) for name in measured.gradients}
        return Measured(whole, gradients, dict.fromkeys(measured.statistics, whole))

    def predict(self, inputs: Arrays, seed: Seed) -> dict[str, Any]:
        tuner = self.recipe.predictor

        def run(program: Program, feed: Arrays) -> dict[str, Any]:
            return dict(
                self._execute(tuner, program, self.placement.batch(feed, program.known_inputs), _key(seed, 0), {})
            )

        return tuner.buckets.run(inputs, run) if self._pads else run(*tuner.select(inputs))

    def _prepare(self, part: Part, *, training: bool) -> tuple[Objective, Program, Arrays]:
        objective = self.recipe.objective(*part, lambda: self._output_types(part[0]), training=training)
        program, feed = objective.select(objective.feed(*part, self.state.loss_scale), pad=self._pads)
        return objective, program, self.placement.batch(feed, program.known_inputs)

    @contextlib.contextmanager
    def _checking_labels(self, part: Part) -> Iterator[None]:
        """If the graph fails because the labels have the wrong shape, says that, and which shape is right."""
        check = functools.partial(
            self.recipe.criterion.check_shapes, *part, functools.cache(lambda: self._output_types(part[0]))
        )
        if (key := signature(part)) not in self._checked:
            check(thorough=False)
            self._checked.add(key)
        try:
            yield
        except InputError:
            check(thorough=True)
            raise

    def _output_types(self, inputs: Arrays) -> Arrays:
        if not self.recipe.predictor.forward.schedule.untraced:
            try:
                return self.recipe.output_types(inputs)
            except (NeedsValue, NeedsSteps):
                logger.info("a shape depends on data, so the model runs once to show its outputs' shapes")
        return self.predict(inputs, (0, 0))

    def _execute(self, tuner: Tuner, program: Program, feed: Arrays, key: np.ndarray, statistics: Arrays) -> Arrays:
        with self._frozen_weights(tuner, program).in_use() as frozen:
            weights = {**frozen, **self.state.statistics, **statistics, **self.state.parameters}
            return execute(self._compiler, program, weights, feed, key)

    def _frozen_weights(self, tuner: Tuner, program: Program) -> Any:
        """Those that `program` needs. A tuned program holds no values, and takes those of the one it came from."""
        owner = program if program.weights and program.weights[0].weight.has_values else tuner.forward
        if owner not in self._frozen:
            handles = {t.name: t.weight for t in owner.weights if t.name not in self.recipe.variable}
            self._frozen[owner] = self.placement.weights(handles, next(iter(self._frozen.values()), None))
        return self._frozen[owner]


def _key(seed: Seed, part: int) -> np.ndarray:
    return np.random.SeedSequence([*seed, part]).generate_state(2)
