"""Compiles for an H100, with no GPU, and compares kernels and memory with `jax.grad` of an op-by-op lowering."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import suture
from suture.graph.parameters.selection import parameters
from suture.lowering import Program
from suture.lowering.tracing.context import Trace, tracing
from suture.runtime.compile.cards import find_card
from suture.runtime.compile.rehearsal import Survey
from suture.runtime.compile.report import CompileReport
from suture.runtime.compile.shapes import abstract_inputs
from suture.runtime.options import executor_for, pipeline_for

from . import graphs

TEXT, IMAGES = {"input_ids": (8, 128)}, {"pixel_values": (8, 3, 224, 224)}
MODELS: dict[str, tuple[Callable[..., suture.Model], dict[str, tuple[int, ...]]]] = {
    "roberta": (graphs.roberta, TEXT),
    "resnet50": (graphs.resnet, IMAGES),
    "smollm2": (graphs.smollm2, TEXT),
}
OPTIMIZER = optax.adamw(2e-5)


def compiled(model: Any, shapes: Any, train: bool, **options: Any) -> CompileReport:
    training = {"loss": "cross_entropy", "optimizer": OPTIMIZER} if train else {}
    return suture.compile_for(model, "h100", shapes, **training, **options)


def op_by_op(
    model: Any, shapes: Any, train: bool, precision: str = "float32", deterministic: bool = False
) -> CompileReport:
    """Each node through its rule, at the same precision. It checks neither indices nor gradients, as Suture does."""
    card = find_card("h100")
    survey = Survey(executor_for({"device": card.device, "precision": precision, "deterministic": deterministic}), card)
    program = Program(pipeline_for("", precision).run(model))
    weights = {tensor.name: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in program.weights}
    learned = {tensor.name: weights.pop(tensor.name) for tensor in parameters(program.model) if tensor.name in weights}
    inputs = abstract_inputs(program.model, shapes)

    def forward(learned: Any, fixed: Any, inputs: Any) -> Any:
        with tracing(Trace(survey.compiler.target)):
            arguments = [(learned | fixed)[tensor.name] for tensor in program.weights]
            return program.outputs(program.evaluate(arguments, inputs))["logits"]

    def step(learned: Any, state: Any, fixed: Any, inputs: Any, labels: Any) -> Any:
        def loss(learned: Any) -> Any:
            return optax.softmax_cross_entropy_with_integer_labels(forward(learned, fixed, inputs), labels).mean()

        with tracing(Trace(survey.compiler.target)):
            value, gradients = jax.value_and_grad(loss)(learned)
        with jax.enable_x64(False):
            changes, state = OPTIMIZER.update(gradients, state, learned)
            return optax.apply_updates(learned, changes), state, value

    if train:
        with jax.enable_x64(True):
            labels = np.zeros(jax.eval_shape(forward, learned, weights, inputs).shape[:-1], np.int64)
        survey.launch(
            None, step, learned, jax.eval_shape(OPTIMIZER.init, learned), weights, inputs, labels, donate=(0, 1)
        )
    else:
        survey.launch(None, forward, learned, weights, inputs)
    return survey.report()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of: {', '.join(MODELS)}")
    parser.add_argument("--file", help="an export of the one model named, in place of the built-in graph")
    parser.add_argument("--work", nargs="+", choices=["inference", "step"], default=["inference", "step"])
    parser.add_argument("--precision", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--deterministic", nargs="+", choices=["no", "yes"], default=["no", "yes"])
    arguments = parser.parse_args()
    print("| model | work | precision | deterministic | launches | op by op | peak MiB | op by op |")
    print("| --- " * 8 + "|")
    for name in arguments.models or MODELS:
        build, shapes = MODELS[name]
        model = suture.load(arguments.file) if arguments.file else build()
        for work, precision, fixed in itertools.product(arguments.work, arguments.precision, arguments.deterministic):
            options = {"train": work == "step", "precision": precision, "deterministic": fixed == "yes"}
            reports = compiled(model, shapes, **options), op_by_op(model, shapes, **options)
            figures = [*(f"{r.launches:,}" for r in reports), *(f"{r.peak_bytes / 2**20:,.0f}" for r in reports)]
            print("|", " | ".join([name, work, precision, fixed, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
