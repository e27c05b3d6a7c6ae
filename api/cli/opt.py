"""`suture opt`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import DumpDir, ModelPath, Passes
from .progress import working


def opt(
    model: ModelPath,
    passes: Passes = "simplify",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where to save the result.")] = None,
    dump_dir: DumpDir = None,
) -> None:
    """Run passes on a model. With no --output or --dump-dir, print the result as text.

    \b
    Example:
      suture opt model.onnx --passes 'simplify,gradient{of=logits}' -o gradient.onnx
    """
    from ..graph import listing
    from ..graph.io.loading import load
    from ..graph.io.saving import save
    from ..passes import Pipeline
    from ..passes.pipeline.dumps.folder import SUMMARY
    from .destinations import check_destinations, files_of

    with working("Running the passes"):
        source = load(model)
        check_destinations(files_of(model, source), model=output, dump_dir=dump_dir)
        result = Pipeline(passes or "").run(source, dump_dir)
        if output:
            save(result, output)
    if dump_dir:
        typer.echo((dump_dir / SUMMARY).read_text("utf-8"), nl=False)
    elif not output:
        typer.echo(listing(result), nl=False)
