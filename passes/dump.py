"""A folder with the graph before and after every pass."""

import contextlib
import os
import re
import shlex
from pathlib import Path
from types import TracebackType

from ..graph import Model, listing
from ..graph.errors import StorageError
from ..graph.files import replacing
from ..graph.layout import Layout
from ..graph.saving import ExternalWriter

WEIGHTS = "weights.data"
SUMMARY = "summary.txt"
REPRODUCER = "reproduce.sh"


class Dump:
    """Writes `NN-pass.onnx` and `NN-pass.txt` for each stage. All of them read one file of weights."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._rows = [("stage", "nodes", "initializers", "weight bytes", "seconds", "pass")]
        self._open_files = contextlib.ExitStack()

    def __enter__(self) -> "Dump":
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._remove_earlier_dump()
        except OSError as error:
            raise StorageError(f"cannot dump to {self._folder}: {error.strerror}") from None
        self._writer = ExternalWriter(
            Layout(), self._open_files.enter_context(replacing(self._folder / WEIGHTS)), WEIGHTS
        )
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._open_files.close()  # after a failed pass too, so that the stages before it load

    def record(self, name: str, text: str, model: Model, seconds: float) -> None:
        stage = f"{len(self._rows) - 1:02}-" + re.sub(r"[^\w-]+", "_", name)[:100]
        weights = {tensor.weight for graph in model.graph.walk() for tensor in graph.initializers}
        counts = (sum(1 for _ in model.graph.all_nodes()), len(model.initializers), sum(w.nbytes for w in weights))
        self._rows.append((stage, *(f"{count:,}" for count in counts), f"{seconds:.3f}", text))  # type: ignore[arg-type]
        self._write(SUMMARY, self._summary().encode())
        self._write(f"{stage}.onnx", self._writer.model(model).SerializeToString(deterministic=True))
        self._write(f"{stage}.txt", listing(model).encode())

    def record_failure(self, text: str) -> str:
        """Writes and returns the command that runs the pass `text` on the last stage."""
        command = shlex.join(
            ["suture", "opt", str(self._folder.absolute() / f"{self._rows[-1][0]}.onnx"), "--passes", text]
        )
        self._write(REPRODUCER, f"{command}\n".encode())
        return command

    def _summary(self) -> str:
        widths = [max(len(row[column]) for row in self._rows) for column in range(5)]
        return "".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:5], widths[1:]), row[5]]) + "\n"
            for row in self._rows
        )

    def _remove_earlier_dump(self) -> None:
        """Stages left from a longer pipeline would read the wrong weights. Only what a summary lists is removed."""
        with contextlib.suppress(FileNotFoundError):
            for stage in re.findall(r"^\d+-[\w-]+", (self._folder / SUMMARY).read_text("utf-8"), re.MULTILINE):
                for suffix in (".onnx", ".txt"):
                    (self._folder / f"{stage}{suffix}").unlink(missing_ok=True)
        (self._folder / REPRODUCER).unlink(missing_ok=True)

    def _write(self, name: str, content: bytes) -> None:
        with replacing(self._folder / name) as file:
            file.write(content)
