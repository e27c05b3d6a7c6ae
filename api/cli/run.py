"""`suture run`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import Deterministic, DeviceName, DumpDir, Initializers, Inputs, Json, ModelPath, Passes, Precision
from .progress import working


def run(
    model: ModelPath,
    inputs: Inputs = None,
    tensor: Annotated[list[str] | None, typer.Option(help="An intermediate tensor to add, by name or glob.")] = None,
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

    from ..graph.io.loading import load
    from ..graph.listing import quoted
    from ..passes import Expose, Pipeline
    from ..runtime.session import Session
    from ..runtime.strict_json import strict_json
    from .arrays import read_arrays, write_arrays
    from .destinations import check_destinations, files_of

    source = load(model)
    check_destinations([*files_of(model, source), inputs, initializers], [output], dump_dir=dump_dir)
    feed = read_arrays(inputs) if inputs else {}
    with working("Compiling and running"):
        session = Session(
            Pipeline([Expose(tensor)]).run(source) if tensor else source,
            initializers=initializers,
            device=device,
            precision=precision,
            deterministic=deterministic,
            pipeline=passes,
            dump_dir=dump_dir,
        )
        values = session.run(None, feed)
    results: dict[str, np.ndarray] = {}
    for description, value in zip(session.get_outputs(), values):
        if isinstance(value, list):  # a sequence, whose tensors may differ in shape
            results |= {f"{description.name}[{index}]": np.asarray(item) for index, item in enumerate(value)}
        elif value is not None:
            results[description.name] = np.asarray(value)
    if output:
        write_arrays(output, results)
    if as_json:
        typer.echo(strict_json({name: array.tolist() for name, array in results.items()}))
        return
    for name, array in results.items():
        typer.echo(f"{quoted(name)}: {array.dtype}{list(array.shape)}")
        if not output:
            typer.echo(np.array2string(array, threshold=64))
