"""A training step as a pure function, and the graphs behind it. Nothing here holds an array on a device."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ...graph import Constant
from ...graph.errors import OptionError, abridged
from ...graph.weights.prepared import Form
from ...lowering import Program
from ...lowering.tracing.context import Array, Check, Trace, tracing
from ...lowering.tracing.program import Verdicts, mark_known
from ..dispatch.dispatcher import Dispatcher
from ..dispatch.executor import Executor
from ..dispatch.history import History
from .copies import copies_of
from .criteria import Arrays, Criterion, GraphCriterion, Probe, Term
from .decoders import NextTokenCriterion
from .master_weights import master_dtype
from .network import Network
from .objective import Objective
from .optimizer_forms import uniform
from .optimizers import default_optimizer
from .python_loss import PythonCriterion
from .teacher import Teacher, TeacherCriterion
from .teacher_rates import teacher_optimizer
from .update import Measured, State, initial_state, update

# A GPU keeps the gradients of up to this many parameters unasked, since they cost it next to nothing.
_FEW_PARAMETERS = 1 << 24

LossSpec = Term | Sequence[Term] | Mapping[str, Term] | Callable[..., Any]


class TrainingWarning(UserWarning):
    """Training goes on, but not quite as it was asked to."""


class Recipe:
    """A network, a loss and an optimizer.

    Attributes:
        trained: The network's trained initializers, then the loss's own parameters.
        graph_objective: The training graph, unless the loss is a function, whose graph waits for an example.
        history: What the training batches so far have decided about executables.
        keeps_gradients: Whether a step returns its gradients. On a CPU that saves time; on a GPU it costs memory.
    """

    def __init__(
        self,
        network: Network,
        loss: LossSpec | None,
        loss_parameters: Mapping[str, Any] | None,
        optimizer: optax.GradientTransformation | None,
        executor: Executor,
        keep_gradients: bool = False,
        teacher: Teacher | None = None,
    ) -> None:
        labelled = (
            None if teacher and loss is None and not loss_parameters else _labelled(loss, loss_parameters, network)
        )
        precision = executor.compiler.target.precision
        criterion = TeacherCriterion(teacher, network.training, precision, labelled) if teacher else labelled
        assert criterion is not None
        self.criterion: Criterion = criterion
        self.network = network
        self.target = target = executor.compiler.target
        self.trained: list[Constant] = [*network.trained, *self.criterion.parameters]
        if not self.trained:
            raise OptionError("nothing is left to train: trainable= and frozen= select no parameter")
        if optimizer is None:
            has_head = bool(network.new_weights)
            optimizer = (
                teacher_optimizer(self.trained, network.masters, teacher.updates)
                if teacher
                else default_optimizer(has_head)
            )
        optimizer = uniform(optimizer)
        self.update = functools.partial(update, optimizer, target, executor.placement.mesh is not None)
        size = sum(tensor.weight.size for tensor in self.trained)
        self.keeps_gradients = keep_gradients or target.platform == "cpu" or size <= _FEW_PARAMETERS
        self.history = History()
        if network.guesses:
            warnings.warn(network.guesses, TrainingWarning, 4)
        self.variable = {tensor.name for tensor in (*self.trained, *network.statistics)}
        self.initial_state = functools.partial(initial_state, optimizer, network.needs_loss_scaling)
        self._executor = executor
        self._objectives: dict[Hashable, Objective] = {}
        is_graph = not isinstance(labelled, PythonCriterion)
        self.graph_objective = self.objective({}, None, dict, training=True) if is_graph else None

    def keep_cache(self) -> None:
        """Goes over to a decoder's graphs that take a past."""
        self.network.keep_cache()
        self._objectives.clear()
        vars(self).pop("predictor", None)
        self.graph_objective = self.graph_objective and self.objective({}, None, dict, training=True)

    @functools.cached_property
    def predictor(self) -> Dispatcher:
        return Dispatcher(self.network.inference, self._executor, variable=self.variable)

    def objective(self, inputs: Arrays, labels: Any, probe: Probe, *, training: bool) -> Objective:
        key = (training, self.criterion.form(labels))
        if key not in self._objectives:
            network, names = self.network, [tensor.name for tensor in self.trained]
            self._objectives[key] = objective = Objective(
                network.training if training else network.inference,
                self.criterion,
                (inputs, labels, probe),
                self._executor,
                variable=self.variable,
                wrt=names if training else None,
                scaled=training and network.needs_loss_scaling,
                straight_through=not network.format_1,
                late_passes=network.late_passes,
                history=self.history if training else None,
            )
            if training and (unread := set(names).difference(objective.reached)):
                listed = abridged(repr(name) for name in names if name in unread)
                warnings.warn(f"the loss does not depend on {listed}, which will not change", TrainingWarning, 4)
        return self._objectives[key]

    @functools.cached_property
    def abstract_state(self) -> State:
        parameters = {t.name: jax.ShapeDtypeStruct(t.shape, master_dtype(t.dtype)) for t in self.trained}
        statistics = {t.name: jax.ShapeDtypeStruct(t.shape, t.dtype) for t in self.network.statistics}
        with jax.enable_x64(True):
            return jax.eval_shape(self.initial_state, parameters, statistics)

    @property
    def reached(self) -> set[str]:
        """The parameters that some loss so far has depended on."""
        return {name for objective in self._objectives.values() for name in objective.reached}

    def step(
        self,
        objective: Objective,
        program: Program,
        copied: tuple[Sequence[str], tuple[Form, ...]],
        state: State,
        spare: tuple[Arrays, list[Array]],
        frozen: Arrays,
        feed: Arrays,
        key: Array,
    ) -> tuple[State, tuple[dict[str, Array], list[Array]], Array, Array, Verdicts]:
        """Forward, loss, backward and update. Returns the state, the next `spare`, the loss, a report and the checks.

        `spare` is donated. It has the last step's gradients, which are never read: XLA writes the new ones there, where
        it would otherwise take fresh memory, and pay for its pages, on every step. And it has the copies of the
        parameters, whose names and forms are `copied`.
        """
        if objective.scale is not None:
            feed = {**feed, objective.scale: state.loss_scale}
        others = {**frozen, **state.statistics}

        def measure(parameters: Arrays, copies: list[Array], checks: list[Check] | None = None) -> Measured:
            weights = {**others, **parameters, **dict(zip(copied[0], copies))}
            with tracing(Trace(self.target, key, checks)):
                values = program.evaluate([weights[tensor.name] for tensor in program.weights], feed)
                return objective.measured(program.outputs(values))

        checks: list[Check] = []
        result, verdicts = measure(state.parameters, spare[1], checks), Verdicts.of(checks)
        result = replace(result, loss=jnp.where(verdicts.all_hold(), result.loss, jnp.nan))
        state, gradients, report = self.update(state, result, lambda at: measure(at, copies_of(copied[1], at)))
        spare = gradients if self.keeps_gradients else {}, copies_of(copied[1], state.parameters)
        return state, spare, result.loss, report, verdicts

    def apply(self, state: State, gradients: dict[str, Array], rest: Measured) -> tuple[State, dict[str, Array], Array]:
        """The update alone. The gradients come apart from the `rest`, so that only they are donated."""
        return self.update(state, replace(rest, gradients=gradients))

    def output_types(self, inputs: Arrays) -> Arrays:
        """The shapes and dtypes of the network's outputs. Raises NeedsValue if they depend on data."""
        program = self.predictor.forward

        def run(weights: list[Array], feed: Arrays, key: Array) -> Arrays:
            with tracing(Trace(self.target, key)):
                return program.outputs(program.evaluate(weights, feed))

        weights = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in program.weights]
        with jax.enable_x64(True):
            return jax.eval_shape(run, weights, mark_known(program, inputs), jax.ShapeDtypeStruct((2,), "uint32"))


def _labelled(loss: Any, parameters: Mapping[str, Any] | None, network: Network) -> Criterion:
    """With None for `loss`, the default one."""
    if callable(loss):
        return PythonCriterion(loss, parameters or {}, network.source)
    if parameters:
        raise OptionError("loss_parameters needs a loss that is a function")
    terms = "cross_entropy" if loss is None else loss
    criterion = GraphCriterion(terms, network.source, bool(network.format_1))
    if network.decoder and network.predicts_tokens:
        criterion = NextTokenCriterion(terms, network.source, network.decoder, loss is None)
    network.expose(criterion.inner)
    return criterion
