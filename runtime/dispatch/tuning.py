"""Chooses the program that serves a batch: the model specialized to its shapes, its device and its live rows."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...graph import Model
from ...graph.gc_pause import collector_paused
from ...graph.traits import flops, is_static
from ...lowering import Program, Target, compat
from ...lowering.specialize.static import specialize
from ...passes import ChannelsLast, FuseAttention, Gradient, Pass, Pipeline, WidenVectorProducts
from ...passes.cpu.loop_over_batch import LoopOverBatch
from ...passes.cpu.trim_activations import TrimActivations
from ...passes.prepare_weights import PrepareWeights
from ..cache import Cache
from ..compile.compiler import MAX_EXECUTABLES
from .batch_planner import BatchPlanner
from .buckets import Buckets


@dataclass(frozen=True)
class Tuning:
    """What pays on one platform.

    Attributes:
        min_saved_flops: The least forward work that skipping dead rows must save, to earn its planning and compiles.
        passes: Rewrites for a graph with static shapes.
        on_one_device: Further ones, where no mesh splits the batch or the weights.
        for_inference: Further ones there, for a graph that gets no gradient.
        after_gradient: Rewrites for the backward pass.
    """

    min_saved_flops: float
    passes: Sequence[Pass] = ()
    on_one_device: Sequence[Pass] = ()
    for_inference: Sequence[Pass] = ()
    after_gradient: Sequence[Pass] = ()


TUNINGS = {
    "cpu": Tuning(
        5e8,
        [ChannelsLast(), *([] if compat.HAS_FAST_VECTOR_PRODUCTS else [WidenVectorProducts()])],
        on_one_device=[PrepareWeights()],
        for_inference=[LoopOverBatch()],
        after_gradient=[TrimActivations()],
    ),
    "gpu": Tuning(5e10, [FuseAttention()]),
}
_HEAVY_OPS = {"Conv", "Gemm", "MatMul"}


class Tuner:
    """Makes programs from one model. It holds no weight arrays, so variants of a model can share it.

    Args:
        finish: Passes that run after the tuning ones, such as Gradient.
        variable: The names of initializers that are trained.
        dump_dir: Gets a folder `tuned-NN` with the passes of each tuned program.
        has_one_device: Whether rows may move between the examples of a batch, and the host can read every weight.

    Attributes:
        forward: The program for `model` as it is. A tuned program reads only weights that this one reads.
        buckets: Like `select`, but pads the axes that keep changing, so that they share programs.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        finish: Pipeline | None = None,
        variable: Collection[str] = (),
        dump_dir: str | os.PathLike[str] | None = None,
        has_one_device: bool = True,
    ) -> None:
        self.forward = Program(model, variable)
        self._target = target
        self._tuning = TUNINGS.get(target.platform, TUNINGS["gpu"])
        self._finish = finish or Pipeline()
        self._variable = variable
        self._has_one_device = has_one_device
        self._dump_dirs = (dump_dir and Path(dump_dir, f"tuned-{count:02}") for count in itertools.count())
        self._choosers: Cache[_Chooser] = Cache(MAX_EXECUTABLES)
        graph = self.forward.model.graph
        self._is_tunable = (
            any(node.kind in _HEAVY_OPS for node in graph.nodes)
            and all(tensor.dtype is not None and tensor.dtype != object for tensor in graph.inputs)
            and self.forward.known_inputs.isdisjoint(tensor.name for tensor in self.forward.model.required_inputs)
        )
        self._input_count = len(self.forward.model.required_inputs)
        self.buckets = Buckets(self.forward, target, variable, self.select, self._tune)

    @functools.cached_property
    def general(self) -> Program:
        """The finished program for any shapes, which serves where there is no tuned one."""
        return Program(self._finish.run(self.forward.model), self._variable) if self._finish.passes else self.forward

    def select(self, inputs: Mapping[str, Any]) -> tuple[Program, Mapping[str, Any]]:
        """The program for these checked inputs, and what to feed it. Inputs may be `jax.ShapeDtypeStruct`s."""
        if not self._is_tunable or len(inputs) != self._input_count:
            return self.general, inputs
        shapes = tuple([value.shape for value in inputs.values()])
        return self._choosers.get(shapes, lambda: self._chooser(inputs))(inputs)

    def _chooser(self, inputs: Mapping[str, Any]) -> "_Chooser":
        return self._tune(self.forward, inputs) or (lambda inputs: (self.general, inputs))

    @collector_paused()
    def _tune(self, forward: Program, inputs: Mapping[str, Any]) -> "_Chooser | None":
        static = specialize(forward, self._target, inputs, self._variable)
        if static is None:
            return None
        programs: Cache[Program] = Cache(MAX_EXECUTABLES)
        work = sum(flops(node) for node in static.graph.nodes if is_static(node))
        may_pack = self._has_one_device and work > self._tuning.min_saved_flops
        planner = BatchPlanner(static) if may_pack else None

        def choose(inputs: Mapping[str, Any]) -> tuple[Program, Mapping[str, Any]]:
            if planner is None:  # the same object, which tells that the choice did not depend on the values
                return programs.get(None, lambda: self._program(static, [])), inputs
            need = planner.need(inputs)
            wanted = planner.rounded([1 << (size - 1).bit_length() for size in need.sizes]) if need else planner.limits
            if need is None or work - planner.flops(wanted) <= max(self._tuning.min_saved_flops, 0.05 * work):
                return programs.get(None, lambda: self._program(static, [])), {**inputs}
            return programs.get(wanted, lambda: self._program(static, planner.passes(wanted))), {
                **inputs,
                **need.feed(wanted),
            }

        return choose

    @collector_paused()
    def _program(self, static: Model, packing: Sequence[Pass]) -> Program:
        tuning, finish = self._tuning, self._finish.passes
        alone = [*tuning.on_one_device, *(() if finish else tuning.for_inference)] if self._has_one_device else []
        # A user's own late passes, such as Recompute, have the last word.
        backward = tuning.after_gradient if finish and isinstance(finish[-1], Gradient) else ()
        pipeline = Pipeline([*packing, *tuning.passes, *alone, *finish, *backward])
        return Program(pipeline.run(static, next(self._dump_dirs)), variable=static.initializers)


_Chooser = Callable[[Mapping[str, Any]], tuple[Program, Mapping[str, Any]]]
