"""A run to a checkpoint, and back. With several hosts, all call these and the first one writes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from . import checkpoint
from .run import Run, StepReport
from .update import Measured


def save_run(run: Run, file: Path, identity: Mapping[str, Any], extra: Any) -> None:
    engine, (pending, terms) = run.engine, run.pending or (None, 0)
    counters: dict[str, Any] = {"seed": run.seed, "steps": run.steps, "pending_steps": run.pending_steps}
    counters |= {"skipped": run.report.skipped_steps, "gradient_norm": run.report.gradient_norm}
    waiting = pending and {
        "terms": terms,
        "loss": str(pending.loss.dtype),
        "gradients": list(pending.gradients),
        "statistics": list(pending.statistics),
    }
    header = {**identity, "run": counters, "pending": waiting, **engine.recipe.history.to_json(), "extra": extra}
    checkpoint.write_checkpoint(file, {**vars(engine.state), "pending": pending}, header, engine.placement)


def load_run(run: Run, file: Path, identity: Mapping[str, Any]) -> Any:
    """Returns the checkpoint's `extra`. An error changes nothing."""
    header, engine = checkpoint.read_header(file), run.engine
    checkpoint.check_same_model(file, header, identity)
    state, pending = engine.state, None
    if waiting := header["pending"]:
        gradients = {name: state.parameters[name] for name in waiting["gradients"]}
        loss = jax.ShapeDtypeStruct((), waiting["loss"])
        pending = Measured(loss, gradients, {name: state.statistics[name] for name in waiting["statistics"]})
    like = {**vars(state), "pending": pending}
    shardings = {**vars(engine.shardings), "pending": pending and engine.layout(pending)}
    loaded = checkpoint.read_arrays(file, like, shardings, engine.placement)
    pending, counters = loaded.pop("pending"), header["run"]
    run.seed, run.steps, run.pending_steps = counters["seed"], counters["steps"], counters["pending_steps"]
    run.report = StepReport(run.steps, gradient_norm=counters["gradient_norm"], skipped_steps=counters["skipped"])
    run.pending = pending and (pending, waiting["terms"])
    engine.state, engine.gradients = type(state)(**loaded), None
    engine.recipe.history.restore(header)
    return header["extra"]
