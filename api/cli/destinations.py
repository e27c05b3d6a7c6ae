"""Checks what a command will write, before it starts its work."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..graph import Model
from ..graph.errors import StorageError
from ..graph.weights.files import check_writable
from ..graph.weights.handles import FileWeight
from ..passes.pipeline.dumps.folder import is_part_of_dump


def files_of(name: str, model: Model) -> list[Path]:
    """The model's own file, and those of its external data."""
    weights = (tensor.weight for tensor in model.initializers.values())
    return [Path(name), *{each.file.path for each in weights if isinstance(each, FileWeight) and each.file.path}]


def check_destinations(
    read: Iterable[Path | None],
    written: Iterable[Path | None] = (),
    *,
    model: Path | None = None,
    dump_dir: Path | None = None,
) -> None:
    """Raises unless each file can be written, and takes the place of none that is read, nor of another.

    Args:
        model: A model that will be saved, perhaps with files of weights beside it.
    """
    inputs, outputs = [path for path in read if path], [path for path in (*written, model) if path]
    for position, path in enumerate(outputs):
        check_writable(path)
        for other in (*inputs, *outputs[:position]):
            if _is_same(path, other):
                raise StorageError(f"{path} is one of this run's other files; name another")
    for path in (*inputs, *outputs):
        real = Path(os.path.realpath(path))
        is_weights = model and re.fullmatch(rf"{re.escape(model.name)}\.data(\.\d+)?", real.name)
        if model and is_weights and _is_same(real.parent, model.parent):
            raise StorageError(f"the weights of {model} would take the place of {path}; name another")
        if dump_dir and is_part_of_dump(real, Path(os.path.realpath(dump_dir))):
            raise StorageError(f"a dump in {dump_dir} would take the place of {path}; name another folder")


def _is_same(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return os.path.realpath(first) == os.path.realpath(second)
