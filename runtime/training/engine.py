"""Keeps the state of a run on its devices, and runs batches through it."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...graph.errors import InputError
from ...lowering import Program
from ...lowering.tracing.context import Array, NeedsSteps, NeedsValue
from ...lowering.tracing.program import Verdicts, mark_known
from ..compile.compiler import signature
from ..compile.rehearsal import Rehearsal
from ..dispatch.call import Call
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.executor import Executor
from ..dispatch.frozen import FrozenWeights
from ..weights.store import READING_THREADS
from .copies import Copies
from .criteria import Arrays, batch_size
from .master_weights import master_values
from .objective import Objective
from .optimizer_forms import keeps_own_weights, tuned_weights
from .recipe import Recipe
from .update import Measured, State, blend, full_gradients

Part = tuple[Arrays, Any]
Seed = tuple[int, int]
_BALLAST = np.zeros(4096, np.float32)

logger = logging.getLogger("suture")


@dataclass(slots=True)
class Launched:
    """What a batch or an update will have found, once the device is done with it.

    Attributes:
        loss: The batch's. It is NaN if a check has failed, and `verdicts` then tell which.
        report: `update`'s, if there was one.
    """

    loss: Array = None
    report: Array = None
    verdicts: Verdicts | None = None


class Engine:
    """Runs a step as one executable where it can, and otherwise as `measure` and `apply`.

    On a `Rehearsal` its state is only types, and it compiles what another engine for the same recipe will run.

    Attributes:
        state: Its buffers are donated to each step. To keep any of them, call `lend` first.
        gradients: Those of the last update, or None. They are donated too.
        shardings: Where each array of the state lies.
    """

    def __init__(self, recipe: Recipe, executor: Executor) -> None:
        self.recipe = recipe
        self.placement = executor.placement
        self._executor = executor
        self._frozen = FrozenWeights(executor, recipe.variable)
        self._cut: set[Program] = set()
        self._checked: set[Hashable] = set()
        self._lent: set[str] = set()
        self._copies = Copies(recipe.variable)
        self.shardings = self._state_shardings()
        self.gradients: dict[str, Array] | None = None
        self.state: State
        if isinstance(executor, Rehearsal):
            self.state = executor.absent(recipe.abstract_state, self.shardings)
            kept = recipe.abstract_state.parameters, self.shardings.parameters
            self.gradients = executor.absent(*kept) if recipe.keeps_gradients else None
        else:
            self.state = self._start()

    def _start(self) -> State:
        recipe, placement = self.recipe, self.placement
        with ThreadPoolExecutor(READING_THREADS) as pool:
            values = zip(recipe.trained, pool.map(master_values, recipe.trained))
            parameters = {t.name: placement.own(array, placement.of(t.name)) for t, array in values}
        statistics = {t.name: placement.place(t.values, placement.of()) for t in recipe.network.statistics}
        return self._chore("start", recipe.initial_state, self.shardings, parameters, statistics, donate=1)

    def _state_shardings(self) -> State:
        """Whatever the optimizer keeps in the shape of a parameter lies where that parameter does."""
        abstract = self.recipe.abstract_state

        def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
            names = (
                key.key for key in path if isinstance(key, jax.tree_util.DictKey) and key.key in abstract.parameters
            )
            return self.placement.of(next((n for n in names if abstract.parameters[n].shape == leaf.shape), None))

        return jax.tree.map_with_path(sharding, abstract)

    def _launch(self, key: Hashable, function: Any, shardings: Any, *arguments: Any, donate: int) -> Any:
        """`function(*arguments)`, laid out as `shardings`. The first `donate` arguments are used up."""

        def placed(*values: Any) -> Any:
            return self.placement.constrain(function(*values), shardings)

        return self._executor.launch(key, placed, *arguments, donate=range(donate))

    def _chore(self, key: Hashable, function: Any, shardings: Any, *arguments: Any, donate: int = 0) -> Any:
        """Like `_launch`, but it is not counted or dumped, and goes on in the background, as while a step compiles."""

        # XLA runs a program with next to no arithmetic on the caller's thread, however much memory it fills.
        def placed(*values: Any) -> Any:
            return self.placement.constrain(function(*values[:-1]), shardings), values[-1] + 1

        return self._executor.chore(key, placed, *arguments, _BALLAST, donate=range(donate))[0]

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

    def foresee(self, parts: Sequence[Part], repeats: float) -> None:
        """Chooses the executables for a run that has `repeats` times as many parts as these."""
        feeds: dict[Objective, list[Arrays]] = defaultdict(list)
        for part in parts:
            with self._checking_labels(part):
                objective, feed = self._feed(part, training=True)
            feeds[objective].append(feed)
        for objective, each in feeds.items():
            with contextlib.suppress(InputError):  # the step that meets it says more
                objective.dispatcher.foresee(each, repeats)

    def step(self, part: Part, seed: Seed) -> Launched:
        """Forward, backward and update for one batch."""
        with self._checking_labels(part):
            objective, feed = self._feed(part, training=True)
            call, key = objective.dispatcher.call(feed), _key(seed, 0)
            schedule = call.program.schedule
            if not (schedule.untraced or schedule.is_too_long or call.program in self._cut):
                try:
                    return self._whole_step(objective, call, key)
                except (NeedsValue, NeedsSteps):
                    logger.info("a shape depends on data, so the step runs as several executables")
                    self._cut.add(call.program)
            measured = self._measure(objective, call, key, {})
        return Launched(measured.loss, self.apply(measured))

    def _whole_step(self, objective: Objective, call: Call, key: np.ndarray) -> Launched:
        program, whole = call.program, self.placement.of()
        feed = mark_known(program, self._executor.stage(call)[0])
        feed.pop(objective.scale, None)  # it is part of the state
        self._reclaim()
        kept = self.shardings.parameters if self.recipe.keeps_gradients else {}
        if kept and self.gradients is None:
            self.gradients = self._chore(
                "spare", functools.partial(jax.tree.map, jnp.zeros_like), kept, self.state.parameters
            )
        frozen, copied = self._frozen.of(objective.dispatcher, program), self._copies.read_by(program)
        spare = self.gradients if kept else {}, self._copies.current(copied[1], self.state.parameters, self._chore)
        with frozen.stored.in_use() as stored:
            self.state, (self.gradients, copies), loss, report, verdicts = self._launch(
                (program, signature(feed)),
                functools.partial(self.recipe.step, objective, program, copied),
                (self.shardings, (kept, whole), whole, whole, whole),
                *(self.state, spare, frozen.read_by(program, stored), feed, key),
                donate=2,
            )
        self._copies.keep(copied[1], self.state.parameters, copies)
        return Launched(loss, report, verdicts)

    def measure(self, parts: list[Part], seed: Seed, statistics: Arrays, *, training: bool) -> Measured:
        """The mean loss and gradients over `parts`."""
        total: Measured | None = None
        for index, part in enumerate(parts):
            with self._checking_labels(part):
                objective, feed = self._feed(part, training=training)
                measured = self._measure(objective, objective.dispatcher.call(feed), _key(seed, index), statistics)
            if measured.terms is None:
                measured = replace(measured, terms=np.float64(batch_size(part[0])))
            total = self.merge(total, measured)
            statistics = {**statistics, **total.statistics}
        assert total is not None
        return total

    def _measure(self, objective: Objective, call: Call, key: np.ndarray, statistics: Arrays) -> Measured:
        outputs = self._run(objective.dispatcher, call, key, statistics, training=bool(objective.reached))
        measured = objective.measured(outputs)
        if self.placement.mesh is None or isinstance(self._executor, Rehearsal):
            return measured
        return jax.tree.map(self.placement.place, measured, self.layout(measured))  # XLA laid it out as it liked

    def merge(self, first: Measured | None, second: Measured) -> Measured:
        """The weighted mean, written over `first`."""
        if first is None:
            return second
        return self._launch(("blend", signature(first, second)), blend, self.layout(second), first, second, donate=1)

    def apply(self, measured: Measured) -> Array:
        """Updates the state from gradients that `measure` gave. Returns `update`'s report."""
        self._reclaim()
        self.gradients = None
        self.state, self.gradients, report = self._launch(
            ("update", signature(measured.loss, measured.gradients, measured.statistics)),
            self.recipe.apply,
            (self.shardings, self.shardings.parameters, self.placement.of()),
            *(self.state, measured.gradients, replace(measured, gradients={}, terms=None)),
            donate=2,
        )
        return report

    def unscaled(self, measured: Measured) -> dict[str, Array]:
        key = ("unscale", signature(measured))
        return self._chore(key, full_gradients, self.shardings.parameters, self.state, measured)

    def layout(self, measured: Measured) -> Measured:
        whole = self.placement.of()
        gradients = {name: self.placement.of(name) for name in measured.gradients}
        terms = None if measured.terms is None else whole
        return Measured(whole, gradients, dict.fromkeys(measured.statistics, whole), terms)

    def predict(self, inputs: Arrays, seed: Seed) -> dict[str, Any]:
        dispatcher = self.recipe.predictor
        return self._run(dispatcher, dispatcher.call(inputs), _key(seed, 0), {}, training=False)

    def tuned(self) -> dict[str, Array]:
        """The parameters to evaluate and export. Some optimizers keep them apart from those that they train."""
        if not keeps_own_weights(self.state.optimizer) or isinstance(self._executor, Rehearsal):
            return self.state.parameters
        names = tuple(sorted(self.recipe.reached or self.state.parameters))
        weights, shardings = (
            {n: each[n] for n in names} for each in (self.state.parameters, self.shardings.parameters)
        )
        tuned = self._chore(("tuned", names), tuned_weights, shardings, self.state.optimizer, weights)
        return self.state.parameters | tuned

    def _feed(self, part: Part, *, training: bool) -> tuple[Objective, Arrays]:
        objective = self.recipe.objective(*part, lambda: self.output_types(part[0]), training=training)
        return objective, objective.feed(*part, self.state.loss_scale)

    @contextlib.contextmanager
    def _checking_labels(self, part: Part) -> Iterator[None]:
        """If the graph fails because the labels have the wrong shape, says that, and which shape is right."""
        if (key := signature(part)) not in self._checked:
            self.recipe.criterion.check_shapes(*part, lambda: self.output_types(part[0]), thorough=False)
            self._checked.add(key)
        try:
            yield
        except InputError:
            self.recipe.criterion.check_shapes(*part, lambda: self.output_types(part[0]), thorough=True)
            raise

    def output_types(self, inputs: Arrays) -> Arrays:
        if not self.recipe.predictor.forward.schedule.untraced:
            try:
                return self.recipe.output_types(inputs)
            except (NeedsValue, NeedsSteps):
                logger.info("a shape depends on data, so the model runs once to show its outputs' shapes")
        return self.predict(inputs, (0, 0))

    def _run(
        self, dispatcher: Dispatcher, call: Call, key: np.ndarray, statistics: Arrays, *, training: bool
    ) -> dict[str, Any]:
        names, forms = self._copies.read_by(call.program)
        parameters = self.state.parameters if training else self.tuned()
        changing = {**self.state.statistics, **statistics, **parameters}
        changing.update(zip(names, self._copies.current(forms, parameters, self._chore)))
        return self._executor.run(call, self._frozen.of(dispatcher, call.program), key, changing)


def _key(seed: Seed, part: int) -> np.ndarray:
    return np.random.SeedSequence([*seed, part]).generate_state(2)
