"""Compiles for a GPU that need not be there."""

import os
from typing import Any

import jax
import numpy as np

from ...graph import Model
from ...graph.errors import OptionError, UnsupportedError
from ...graph.io.loading import ModelSource, load
from ...graph.stream_plan import check_plan
from ...lowering.tracing.context import NeedsSteps, NeedsValue, Trace, tracing
from ...lowering.tracing.program import Verdicts
from ...passes import Pipeline
from ..defaults import pipeline_for
from ..devices import target_for
from ..dispatch.tuning import Tuner
from ..training.abstract import rehearse_step
from .cards import find_card
from .compiler import Compiler
from .rehearsal import KEY, Rehearsal
from .report import CompileReport
from .shapes import Shapes, abstract_inputs

Folder = str | os.PathLike[str] | None


def compile_for(
    model: ModelSource,
    target: str = "h100",
    shapes: Shapes | None = None,
    *,
    precision: str = "float32",
    deterministic: bool = False,
    pipeline: Pipeline | str | None = None,
    dump_dir: Folder = None,
    loss: Any = None,
    labels: jax.ShapeDtypeStruct | np.ndarray | None = None,
    **training: Any,
) -> CompileReport:
    """Compiles a model for a GPU, on a machine with or without one, and reports its kernels and memory.

    Args:
        shapes: Inputs' shapes, or the sizes of named axes. Other inputs follow by their axes' names.
        loss: Compiles a training step with this loss, in place of inference.
        labels: An example of the labels, if they are not of the shape and dtype that the loss expects by default.
        training: The `Trainer`'s other options, such as `optimizer` and `trainable`.

    The other options are those of `compile`.

    Example:
        report = suture.compile_for("model.onnx", "h100", {"input_ids": (8, 128)}, loss="cross_entropy")
        report.peak_bytes, report.fits

    It needs the `cuda-compile` extra. The figures are for a batch with no padding, which takes the most.
    """
    if loss is None and (training or labels is not None):
        raise OptionError(f"{next(iter(training), 'labels')}= is an option of a training step, which needs loss=")
    card = find_card(target)
    rehearsal = Rehearsal(Compiler(card.device, target_for(card.device, precision), deterministic, dump_dir), card)
    source = load(model)
    check_plan(source.graph)
    inputs = abstract_inputs(source, shapes or {})
    labels = None if labels is None else jax.ShapeDtypeStruct(labels.shape, labels.dtype)
    try:
        if loss is None:
            tuned = pipeline_for(pipeline, precision).run(source, dump_dir)
            _rehearse_inference(rehearsal, tuned, inputs, dump_dir)
        else:
            options = {**training, "loss": loss, "pipeline": pipeline, "dump_dir": dump_dir}
            rehearse_step(rehearsal, source, inputs, labels, **options)
        return rehearsal.report()
    except (NeedsSteps, NeedsValue) as need:
        cause = need.node.label if isinstance(need, NeedsValue) else "a loop or branch"
        raise UnsupportedError(
            f"{cause} needs the host or the values of the inputs, so the model is not one executable"
        ) from None


def _rehearse_inference(rehearsal: Rehearsal, model: Model, inputs: dict[str, Any], dump_dir: Folder) -> None:
    program, feed = Tuner(model, rehearsal.target, dump_dir=dump_dir).select(inputs)

    def run(weights: list[Any], feed: dict[str, Any], key: Any) -> Any:
        with tracing(Trace(rehearsal.target, key, [])) as trace:
            return program.outputs(program.evaluate(weights, feed)), Verdicts.of(trace.checks or ())

    weights = {tensor.name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in program.weights}
    if program.schedule.is_too_long:
        rehearsal.in_pieces(program, weights, feed)
    else:
        rehearsal.call(run, list(weights.values()), feed, KEY)
