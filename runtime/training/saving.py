"""The files that a Trainer writes and reads."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ...graph import Model
from ...graph.errors import UnsupportedError
from ...graph.io.saving import save
from ..sharding import fetch
from . import checkpoint
from .engine import Engine
from .identity import identify
from .network import with_values
from .recipe import Recipe
from .run import Run
from .storage import write_safetensors
from .update import Measured

PathLike = str | os.PathLike[str]


class Saving:
    """The methods of `Trainer` that deal with files. With several hosts, all call them and the first one writes."""

    _engine: Engine
    _recipe: Recipe
    _run: Run
    _name: str

    def save_checkpoint(self, path: PathLike, extra: Any = None) -> None:
        """Saves all that the run needs to go on, to the folder `path`. A kill leaves the earlier checkpoint whole.

        Args:
            extra: Anything that JSON can hold, such as a position in the data. `load_checkpoint` returns it.
        """
        run, (pending, terms) = self._run, self._run.pending or (None, 0)
        counters = {name: value for name, value in vars(run).items() if name != "pending"}
        waiting = pending and {
            "terms": terms,
            "loss": str(pending.loss.dtype),
            "gradients": list(pending.gradients),
            "statistics": list(pending.statistics),
        }
        shapes = self._recipe.graph_objective and self._recipe.graph_objective.shapes_seen
        header = {**self._identity, "run": counters, "pending": waiting, "shapes": shapes, "extra": extra}
        tree = {**vars(self._engine.state), "pending": pending}
        checkpoint.write_checkpoint(checkpoint.checkpoint_file(path), tree, header, self._engine.placement)

    def load_checkpoint(self, path: PathLike) -> Any:
        """Goes on from a checkpoint, saved on any devices. Returns its `extra`. An error changes nothing."""
        file, engine = checkpoint.checkpoint_file(path), self._engine
        header = checkpoint.read_header(file)
        checkpoint.check_same_model(file, header, self._identity)
        state, pending = engine.state, None
        if waiting := header["pending"]:
            gradients = {name: state.parameters[name] for name in waiting["gradients"]}
            loss = jax.ShapeDtypeStruct((), waiting["loss"])
            pending = Measured(loss, gradients, {name: state.statistics[name] for name in waiting["statistics"]})
        like = {**vars(state), "pending": pending}
        shardings = {**vars(engine.shardings), "pending": pending and engine.layout(pending)}
        loaded = checkpoint.read_arrays(file, like, shardings, engine.placement)
        pending = loaded.pop("pending")
        self._run = Run(**header["run"], pending=pending and (pending, waiting["terms"]))
        engine.state, engine.gradients = type(state)(**loaded), None
        if objective := self._recipe.graph_objective:
            objective.shapes_seen = header["shapes"] or []
        return header["extra"]

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        shapes = {tensor.name: list(tensor.shape) for tensor in self._recipe.trained}
        checksums = identify(self._recipe.network.source, self._recipe.variable)
        return {"model": Path(self._name).name, "parameters": shapes, **checksums}

    def export(self, path: PathLike, *, merge: bool = True) -> None:
        """Saves the tuned model for inference, with the inputs, outputs, opset and metadata that it came with.

        Args:
            merge: Adds each adapter to its layer's weight. With False they stay weights that a session can swap.
        """
        model = self._recipe.network.exported(self._values(), merge)
        self._write(lambda: save(model, path))

    def to_model(self, *, merge: bool = True) -> Model:
        """What `export` saves, as a `Model` with its own copy of the trained weights."""
        return self._recipe.network.exported({n: np.array(v) for n, v in self._values().items()}, merge)

    def export_step(self, path: PathLike) -> None:
        """Saves the forward pass, loss and gradients as one ONNX graph, with the current weights.

        Its inputs are the model's and the labels. Its outputs are `loss`, each parameter's `<name>_grad`, and each
        running statistic's `<name>_next`.
        """
        if (objective := self._recipe.graph_objective) is None:
            raise UnsupportedError("a loss that is a Python function cannot be saved as ONNX")
        model = with_values(objective.finish.run(objective.model), self._values())
        self._write(lambda: save(model, path))

    def save_parameters(self, path: PathLike) -> None:
        """Saves only what training has changed, as safetensors: with LoRA, the adapters.

        `compile(initializers=path)` and `Session.update_initializers(path)` take the file.
        """
        stored = self._recipe.network.source.initializers
        values = {n: v.astype(stored[n].dtype, copy=False) if n in stored else v for n, v in self._values().items()}
        self._write(lambda: write_safetensors(Path(path), values))

    def _values(self) -> dict[str, np.ndarray]:
        state = self._engine.state
        return {name: fetch(array) for name, array in (state.parameters | state.statistics).items()}

    def _write(self, write: Callable[[], None]) -> None:
        if self._engine.placement.writes_files:
            write()
        self._engine.placement.wait_for_all("export")
