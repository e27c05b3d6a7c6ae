"""`suture compile`."""

import json
from typing import Annotated, Any

import typer

from .options import Deterministic, DumpDir, Json, ModelPath, Passes, Precision, Shapes, parse_shapes


def compile(
    model: ModelPath,
    target: Annotated[str, typer.Option(help="The GPU to compile for. It need not be there.")] = "h100",
    shape: Shapes = None,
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
    """Compile for a GPU, with or without one, and report kernels, streams and peak memory.

    \b
    Example:
      suture compile model.onnx --target h100 --shape input_ids=8x128 --train
    """
    from ..runtime.compile.offline import compile_for

    training: dict[str, Any] = {"trainable": trainable} if trainable else {}
    report = compile_for(
        model,
        target,
        parse_shapes(shape),
        precision=precision,
        deterministic=deterministic,
        pipeline=passes,
        dump_dir=dump_dir,
        loss=loss or ("cross_entropy" if train or trainable else None),
        **training,
    )
    typer.echo(json.dumps(report.to_dict()) if as_json else str(report))
