"""`suture run`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from .options import Deterministic, DeviceName, DumpDir, Initializers, Json, ModelPath, Passes, Precision


def run(
    model: ModelPath,
    inputs: Annotated[Path | None, typer.Option(help="The named inputs, as .npz or .safetensors.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz or .safetensors file to write.")] = None,
    initializers: Initializers = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    deterministic: Deterministic = False,
    passes: Passes = None,
    dump_dir: DumpDir = None,
    as_json: Json = False,
) -> None:
    """Compile a model and run it once.

    \b
    Example:
      suture run model.onnx --inputs in.npz -o out.npz
    """
    import numpy as np

    from ..graph.listing import quoted
    from ..runtime.session import Session
    from .arrays import read_arrays, write_arrays

    feed = read_arrays(inputs) if inputs else {}
    session = Session(
        model,
        initializers=initializers,
        device=device,
        precision=precision,
        deterministic=deterministic,
        pipeline=passes,
        dump_dir=dump_dir,
    )
    results = dict(zip([value.name for value in session.get_outputs()], map(np.asarray, session.run(None, feed))))
    if output:
        write_arrays(output, results)
    if as_json:
        typer.echo(json.dumps({name: array.tolist() for name, array in results.items()}))
        return
    for name, array in results.items():
        typer.echo(f"{quoted(name)}: {array.dtype}{list(array.shape)}")
        if not output:
            typer.echo(np.array2string(array, threshold=64))
