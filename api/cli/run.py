"""`suture run`."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import (
    Adapter,
    Columns,
    Deterministic,
    DeviceName,
    DumpDir,
    Initializers,
    Json,
    MaxLength,
    ModelPath,
    Passes,
    Precision,
    Preprocessor,
    TokenizerName,
)
from .progress import show_warnings_plainly, working

if TYPE_CHECKING:
    import numpy as np

    from ..runtime.session import Session
    from ..runtime.training.dataset import Examples


def run(
    context: typer.Context,
    model: ModelPath,
    inputs: Annotated[
        Path | None, typer.Option("--inputs", "--data", help="Named arrays, a table, lines of text, or pictures.")
    ] = None,
    tensor: Annotated[list[str] | None, typer.Option(help="An intermediate tensor to add, by name or glob.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A .npz or .safetensors file to write.")] = None,
    tokenizer: TokenizerName = None,
    preprocessor: Preprocessor = None,
    columns: Columns = None,
    max_length: MaxLength = None,
    batch_size: Annotated[int, typer.Option(min=1, help="For a table, text or pictures.")] = 16,
    initializers: Initializers = None,
    adapter: Adapter = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    deterministic: Deterministic = False,
    passes: Passes = None,
    dump_dir: DumpDir = None,
    as_json: Json = False,
) -> None:
    """Compile a model and run it. A classifier's answers are printed by name.

    \b
    Examples:
      suture run model.onnx --inputs in.npz -o out.npz
      suture run tuned.onnx --inputs new.csv --tokenizer org/repo
      suture run tuned.onnx --inputs photo.jpg
    """
    import numpy as np

    from ..graph.errors import printable
    from ..graph.listing import quoted
    from ..passes import Expose, Pipeline
    from ..runtime.data.arrays import read_arrays
    from ..runtime.data.formats import holds_arrays
    from ..runtime.data.reader import Reader
    from ..runtime.session import Session
    from ..runtime.strict_json import strict_json
    from .arrays import write_arrays
    from .destinations import check_destinations, files_of

    context.with_resource(warnings.catch_warnings())
    show_warnings_plainly()
    how: dict[str, Any] = {"tokenizer": tokenizer, "preprocessor": preprocessor, "max_length": max_length}
    reader = Reader(model, labels=False, columns=columns or (), **how)
    source = reader.model
    check_destinations([*files_of(model, source), inputs, initializers], [output], dump_dir=dump_dir)
    data = reader.read(inputs) if inputs and not holds_arrays(inputs) else None
    feed = read_arrays(inputs) if inputs and data is None else {}
    with working("Compiling and running"):
        session = Session(
            Pipeline([Expose(tensor)]).run(source) if tensor else source,
            initializers=initializers,
            adapter=adapter,
            device=device,
            precision=precision,
            deterministic=deterministic,
            pipeline=passes,
            dump_dir=dump_dir,
        )
        fixed = next((t.shape[0] for t in source.required_inputs if t.shape and isinstance(t.shape[0], int)), None)
        results = _results(session, feed) if data is None else _in_batches(session, data, fixed, batch_size)
    answers = reader.answers(results, data)
    if output:
        write_arrays(output, results)
    if as_json:
        named = {"class": [name for _, name, _ in answers]} if answers else {}
        typer.echo(strict_json(named | {name: array.tolist() for name, array in results.items()}))
        return
    for name, array in results.items() if data is None or not answers or tensor else ():
        typer.echo(f"{quoted(name)}: {array.dtype}{list(array.shape)}")
        if not output:
            typer.echo(np.array2string(array, threshold=64))
    for place, name, probability in answers:
        typer.echo("\t".join(printable(text).replace("\n", "\\n") for text in (place, name, f"{probability:.4f}")))


def _results(session: "Session", feed: Mapping[str, Any]) -> dict[str, "np.ndarray"]:
    import numpy as np

    from ..runtime.training.criteria import as_scores

    results: dict[str, np.ndarray] = {}
    for description, value in zip(session.get_outputs(), session.run(None, feed)):
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            results[description.name] = as_scores(value)
        elif isinstance(value, list):  # a sequence, whose tensors may differ in shape
            results |= {f"{description.name}[{index}]": np.asarray(item) for index, item in enumerate(value)}
        elif value is not None:
            results[description.name] = np.asarray(value)
    return results


def _in_batches(session: "Session", data: "Examples", fixed: int | None, size: int) -> dict[str, "np.ndarray"]:
    import numpy as np

    from ..graph.errors import InputError

    size = fixed or min(size, len(data))

    def parts() -> Iterator[dict[str, np.ndarray]]:
        for (feed, _), count in data.full_batches(size):
            results = _results(session, feed)
            if other := next((name for name, array in results.items() if array.shape[:1] != (size,)), None):
                raise InputError(f"the output {other!r} has no row for each example; give the inputs as a .npz")
            yield {name: array[:count] for name, array in results.items()}

    found = list(parts())
    return {name: np.concatenate([each[name] for each in found]) for name in found[0]}
