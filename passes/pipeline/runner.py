"""Runs passes in order, checking the graph after each."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...graph import Model
from ...graph.checks import check
from ...graph.edit import relink
from ...graph.errors import ModelError, PipelineError, SutureError
from ...graph.gc_pause import collector_paused
from ...graph.io.loading import ModelSource, load
from . import syntax
from .base import FunctionPass, Pass
from .dumps import Dump
from .options import create_pass


class Pipeline:
    """An ordered list of passes. The same input gives the same bytes.

    Args:
        passes: Passes, functions of a `Model` and other pipelines; or a pipeline's text.

    Example:
        Pipeline("simplify,gradient{of=loss}").run("model.onnx", dump_dir="dump")

    A wrong order is refused here, with the reason.
    """

    def __init__(self, passes: str | Iterable[Pass | Pipeline | Callable[[Model], Any]] = ()) -> None:
        if isinstance(passes, str):
            passes = [create_pass(name, options) for name, options in syntax.parse(passes)]
        self.passes = tuple(step for item in passes for step in _as_passes(item))
        earlier: set[str] = set()
        for step in self.passes:
            for name, reason in step.not_after.items():
                if name in earlier:
                    raise PipelineError(f"{step.name} cannot run after {name}: {reason}")
            earlier.add(step.name)

    @classmethod
    def parse(cls, text: str) -> Pipeline:
        """The pipeline that prints as `text`."""
        return cls(text)

    @collector_paused()
    def run(self, model: ModelSource, dump_dir: str | os.PathLike[str] | None = None) -> Model:
        """Returns a new model; `model` is untouched.

        `dump_dir` gets the input and the graph after each pass, as `.onnx` and as text, a summary and a page. If a pass
        fails, it also gets the command that repeats the failure.
        """
        model = load(model).copy()
        check(model)
        with contextlib.nullcontext() if dump_dir is None else Dump(dump_dir) as dump:
            if dump:
                dump.record("input", "input", model, seconds=0)
            for position, step in enumerate(self.passes):
                started = time.perf_counter()
                try:
                    _apply(step, model, self.passes[position + 1 :])
                except Exception as error:
                    raise self._failure(position, error, dump) from error
                if dump:
                    dump.record(step.name, str(step), model, time.perf_counter() - started)
            if dump:
                dump.record_result(model)
        return model

    def _failure(self, position: int, error: Exception, dump: Dump | None) -> SutureError:
        step = self.passes[position]
        after = f" (after {Pipeline(self.passes[:position])})" if position else ""
        cause = str(error) if isinstance(error, SutureError) else f"{type(error).__name__}: {error}"
        message = f"{step.name} failed{after}: {cause}"
        if dump:
            message += f"\nTo repeat the failure: {dump.record_failure(str(step))}"
        elif not isinstance(error, SutureError):
            message += "\nGive a dump_dir to keep the graph that the pass was given."
        return (type(error) if isinstance(error, SutureError) else PipelineError)(message)

    def __iter__(self) -> Iterator[Pass]:
        return iter(self.passes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipeline) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return ",".join(map(str, self.passes))

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"


def _as_passes(item: Any) -> tuple[Pass, ...]:
    if isinstance(item, Pipeline):
        return item.passes
    if isinstance(item, Pass):
        return (item,)
    if isinstance(item, type) or not callable(item):
        raise PipelineError(f"expected a pass such as Simplify(), or a function of a model; found {item!r}")
    return (FunctionPass(item),)


def _apply(step: Pass, model: Model, later: Sequence[Pass]) -> None:
    for each in later if step.drops_names else ():
        each.anticipate(model)
    names = {name for each in later for name in each.mentioned_names()} if step.drops_names else ()
    kept = [tensor for tensor in model.graph.defined() if tensor.name in names] if names else []
    model.graph.outputs += kept
    step.apply(model)
    del model.graph.outputs[len(model.graph.outputs) - len(kept) :]
    try:
        check(model)
    except ModelError as error:
        raise PipelineError(f"it left an invalid graph: {error}") from None
    relink(model)
