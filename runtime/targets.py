"""Compiles for a GPU that need not be there."""

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..graph import Model
from ..graph.errors import OptionError, UnsupportedError
from ..graph.loading import ModelSource, load
from ..graph.streams import check_plan
from ..lowering import Target
from ..lowering.context import NeedsSteps, NeedsValue, Trace, tracing
from ..lowering.program import Verdicts
from ..passes import Pipeline
from .cards import Card, find_card
from .compiler import Compiler
from .defaults import pipeline_for
from .devices import target_for
from .report import CompileReport
from .shapes import Shapes, abstract_inputs
from .training.abstract import abstract_step
from .tuning import Tuner

Folder = str | os.PathLike[str] | None
# A function, its abstract arguments, and the positions of those that it may overwrite.
Computation = tuple[Callable[..., Any], Sequence[Any], Sequence[int]]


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
    compiler = Compiler(card.device, target_for(card.device, precision), deterministic, dump_dir)
    source = load(model)
    check_plan(source.graph)
    inputs = abstract_inputs(source, shapes or {})
    labels = None if labels is None else jax.ShapeDtypeStruct(labels.shape, labels.dtype)
    try:
        if loss is None:
            tuned = pipeline_for(pipeline, precision).run(source, dump_dir)
            computation = _inference(tuned, compiler.target, inputs, dump_dir)
        else:
            options = {**training, "loss": loss, "pipeline": pipeline, "dump_dir": dump_dir}
            computation = abstract_step(source, compiler.target, inputs, labels, **options)
        return report_on(computation, compiler, card)
    except (NeedsSteps, NeedsValue) as need:
        cause = need.node.label if isinstance(need, NeedsValue) else "a loop or branch"
        raise UnsupportedError(
            f"{cause} needs the host or the values of the inputs, so the model is not one executable"
        ) from None


def report_on(computation: Computation, compiler: Compiler, card: Card) -> CompileReport:
    function, arguments, donate = computation
    on_card = jax.sharding.make_single_device_sharding(card.device)
    placed = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_card), arguments)
    with tempfile.TemporaryDirectory() as dump:
        executable = compiler.compile(function, placed, donate, xla_dump_to=dump, xla_dump_hlo_as_text=True)
        return CompileReport.of(executable, card, Path(dump))


def _inference(model: Model, target: Target, inputs: dict[str, Any], dump_dir: Folder) -> Computation:
    program, feed = Tuner(model, target, dump_dir=dump_dir).select(inputs)

    def run(weights: list[Any], feed: dict[str, Any], key: Any) -> Any:
        with tracing(Trace(target, key, [])) as trace:
            return program.outputs(program.evaluate(weights, feed)), Verdicts.of(trace.checks or ())

    weights = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in program.weights]
    return run, (weights, feed, np.zeros(2, np.uint32)), ()
