"""A folder with the graph before and after every pass."""

import contextlib
import os
import re
import shlex
from pathlib import Path

from ....graph import Model, Tensor, Variable
from ....graph.errors import StorageError
from ....graph.io.saving import ExternalWriter
from ....graph.weights.aliases import replace_everywhere
from ....graph.weights.files import replacing
from ....graph.weights.layout import Layout
from .page import page
from .stage import COLUMNS, Stage

WEIGHTS = "weights.data"
SUMMARY = "summary.txt"
PAGE = "index.html"
REPRODUCER = "reproduce.sh"


class Dump:
    """Writes `NN-pass.onnx` and `NN-pass.txt` for each stage. All of them read one file of weights."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._stages: list[Stage] = []
        self._open_files = contextlib.ExitStack()

    def __enter__(self) -> "Dump":
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._remove_earlier_dump()
        except OSError as error:
            raise StorageError(f"cannot dump to {self._folder}: {error.strerror}") from None
        file = self._open_files.enter_context(replacing(self._folder / WEIGHTS))
        self._writer = ExternalWriter(Layout(), file, WEIGHTS)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):  # from writing the weights, whose file is then not whole
            self._open_files.__exit__(kind, error, None)
        self._open_files.close()  # after a failed pass too, so that the stages before it load

    def record(self, name: str, text: str, model: Model, seconds: float) -> None:
        name = f"{len(self._stages):02}-" + re.sub(r"[^\w-]+", "_", name)[:60]
        self._stages.append(stage := Stage.of(name, text, model, seconds))
        self._write(SUMMARY, self._summary().encode())
        proto = self._writer.model(_with_absent_weights_as_inputs(model))
        self._write(f"{name}.onnx", proto.SerializeToString(deterministic=True))
        self._write(f"{name}.txt", stage.listing.encode())

    def record_result(self, model: Model) -> None:
        self._write(PAGE, page(self._stages, model).encode())

    def record_failure(self, text: str) -> str:
        """Writes and returns the command that runs the pass `text` on the last stage."""
        given = self._folder.absolute() / f"{self._stages[-1].name}.onnx"
        command = shlex.join(["suture", "opt", str(given), "--passes", text])
        self._write(REPRODUCER, f"{command}\n".encode())
        self._write(PAGE, page(self._stages, failure=command).encode())
        return command

    def _summary(self) -> str:
        rows = [COLUMNS, *(stage.row() for stage in self._stages)]
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        return "".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:5], widths[1:]), row[5]]) + "\n" for row in rows
        )

    def _remove_earlier_dump(self) -> None:
        """Stages left from a longer pipeline would read the wrong weights. Only what a summary lists is removed."""
        with contextlib.suppress(FileNotFoundError):
            summary = (self._folder / SUMMARY).read_text("utf-8", "replace")
            for stage in re.findall(r"^\d+-[\w-]+", summary, re.MULTILINE):
                for suffix in (".onnx", ".txt"):
                    (self._folder / f"{stage}{suffix}").unlink(missing_ok=True)
        (self._folder / REPRODUCER).unlink(missing_ok=True)

    def _write(self, name: str, content: bytes) -> None:
        with replacing(self._folder / name) as file:
            file.write(content)


def is_part_of_dump(path: Path, folder: Path) -> bool:
    """Whether a dump in `folder` may replace or remove `path`. A session dumps to `tuned-NN` inside it too."""
    is_inside = path.parent == folder or (path.parent.parent == folder and path.parent.name.startswith("tuned-"))
    is_stage = re.fullmatch(r"\d\d+-[\w-]+\.(onnx|txt)", path.name)
    return is_inside and bool(is_stage or path.name in (WEIGHTS, SUMMARY, PAGE, REPRODUCER))


def _with_absent_weights_as_inputs(model: Model) -> Model:
    """A tuned program holds no weights, and its dump should still be valid ONNX."""
    if all(tensor.weight.has_values for tensor in model.graph.initializers):
        return model
    model = model.copy()
    graph = model.graph
    inputs: dict[Tensor, Tensor] = {
        tensor: Variable(tensor.name, tensor.dtype, tensor.shape)
        for tensor in graph.initializers
        if not tensor.weight.has_values
    }
    graph.initializers = [tensor for tensor in graph.initializers if tensor not in inputs]
    graph.inputs = [*(tensor for tensor in graph.inputs if tensor not in inputs), *inputs.values()]
    replace_everywhere(model, inputs)
    return model
