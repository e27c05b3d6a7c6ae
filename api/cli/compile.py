"""`suture compile`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Deterministic, DumpDir, Json, ModelPath, Passes, Precision, Shapes, parse_shapes


def compile(
    model: ModelPath,
    target: Annotated[str, typer.Option(help="The GPU to compile for. It need not be there.")] = "h100",
    shape: Shapes = None,
    inputs: Annotated[
        Path | None, typer.Option(help="An example batch, as .npz or .safetensors. Its padding is skipped.")
    ] = None,
    labels: Annotated[str, typer.Option(help="The name of that batch's array of labels, if it has one.")] = "labels",
    train: Annotated[bool, typer.Option("--train", help="Compile a training step with AdamW.")] = False,
    loss: Annotated[
        str | None, typer.Option(help="The step's loss; cross_entropy by default. Implies --train.")
    ] = None,
    trainable: Annotated[list[str] | None, typer.Option(help="Parameters to train, by name or glob.")] = None,
    precision: Precision = "float32",
    deterministic: Deterministic = False,
    passes: Passes = None,
    dump_dir: DumpDir = None,
    as_json: Json = False,
) -> None:
    """Compile for a GPU, with or without one, and report kernels, peak memory and an estimate of the time.

    \b
    Example:
      suture compile model.onnx --target h100 --shape input_ids=8x128 --train
      suture compile model.onnx --inputs batch.npz --precision bfloat16
    """
    from ..graph.errors import OptionError
    from ..graph.io.loading import load
    from ..runtime.compile.offline import compile_for
    from ..runtime.data.arrays import read_arrays

    source, shapes, examples = load(model), parse_shapes(shape), read_arrays(inputs) if inputs else {}
    if twice := sorted(shapes.keys() & examples.keys()):
        raise OptionError(f"{twice[0]!r} has both a --shape and an example in {inputs}; give one of them")
    loss = loss or ("cross_entropy" if train or trainable else None)
    training: dict[str, Any] = {"trainable": trainable} if trainable else {}
    if labels in examples and labels not in {tensor.name for tensor in source.required_inputs}:
        example = examples.pop(labels)
        training |= {"labels": example} if loss else {}
    report = compile_for(
        source,
        target,
        {**shapes, **examples},
        precision=precision,
        deterministic=deterministic,
        pipeline=passes,
        dump_dir=dump_dir,
        loss=loss,
        **training,
    )
    typer.echo(json.dumps(report.to_dict()) if as_json else str(report))
