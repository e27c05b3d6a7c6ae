"""`suture debug`."""

import dataclasses
import json
from typing import Annotated

import typer

from .options import DeviceName, Inputs, Json, ModelPath, Precision


def debug(
    model: ModelPath,
    inputs: Inputs = None,
    nan: Annotated[bool, typer.Option("--nan", help="Look for the first NaN instead.")] = False,
    against: Annotated[
        str | None,
        typer.Option("--against", "--teacher", help="A float original. Lists each quantized layer's error instead."),
    ] = None,
    tolerance: Annotated[float, typer.Option(help="The largest difference, relative to a tensor's norm.")] = 1e-4,
    device: DeviceName = None,
    precision: Precision = "float32",
    as_json: Json = False,
) -> None:
    """Find the first node that differs from onnxruntime, or that makes a NaN. Exits with 1 if there is one.

    \b
    Example:
      suture debug model.onnx --inputs in.npz --nan
      suture debug int4.onnx --against float.onnx --inputs in.npz
    """
    from ..debug import first_difference, first_nan, layer_errors
    from ..runtime.data.arrays import read_arrays
    from ..runtime.strict_json import strict_json

    feed, options = read_arrays(inputs) if inputs else {}, {"device": device, "precision": precision}
    if against is not None:
        if nan:
            raise typer.BadParameter("give either --nan or --against")
        layers = layer_errors(model, against, feed, **options)
        rows = (
            f"{each.error:8.2%}  {each.accumulated:11.2%}  {each.op} {each.node or each.tensor!r}" for each in layers
        )
        table = "\n".join(["   error  accumulated  layer", *rows])
        typer.echo(strict_json({"layers": list(map(dataclasses.asdict, layers))}) if as_json else table)
        return
    finding = first_nan(model, feed, **options) if nan else first_difference(model, feed, tolerance, **options)
    if as_json:
        typer.echo(json.dumps(finding and dataclasses.asdict(finding)))
    else:
        typer.echo(finding or ("No output has a NaN." if nan else "The outputs agree with onnxruntime's."))
    raise typer.Exit(1 if finding else 0)
