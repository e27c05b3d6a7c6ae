"""Uses spoiled files as a user would, in a process with little memory and time that is replaced when it dies."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import resource
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import suture
from suture.cli.inspect import inspect
from suture.graph.edit import constant_of
from suture.graph.listing import listing

_DATA_BYTES, _RESIDENT_BYTES, _CPU_SECONDS, _WALL_SECONDS = 4 << 30, 2 << 30, 20, 300
_PASSES = ["simplify,share-initializers,layout-external-data", "simplify,assign-streams"]


def outcomes(mutants):
    """For each (seed, file's bytes, feed): the seed, and "refused", "ran" or a description of a fault."""
    mutants, is_done = iter(mutants), False
    while not is_done:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _confine) as pool:
            for seed, data, feed in mutants:
                try:
                    outcome = pool.submit(_outcome, seed, data, feed).result()
                except BrokenProcessPool:
                    outcome = "the process died, or ran out of time"
                yield seed, outcome
                if outcome.startswith("the process"):
                    break
            else:
                is_done = True


def _confine():
    os.nice(5)
    os.environ.update(JAX_PLATFORMS="cpu", SUTURE_CACHE="off", XLA_FLAGS="--xla_backend_optimization_level=0")
    resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES, _DATA_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")


def _outcome(seed, data, feed):
    usage = resource.getrusage(resource.RUSAGE_SELF)
    deadline = int(usage.ru_utime + usage.ru_stime) + _CPU_SECONDS
    resource.setrlimit(resource.RLIMIT_CPU, (deadline, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    faulthandler.dump_traceback_later(_WALL_SECONDS, exit=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            use(seed, data, feed, Path(folder))
        outcome = "ran"
    except suture.SutureError:
        outcome = "refused"
    except Exception:
        outcome = traceback.format_exc(-4)
    faulthandler.cancel_dump_traceback_later()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return f"the process grew to {peak >> 20} MB" if peak > _RESIDENT_BYTES else outcome


def use(seed, data, feed, folder):
    (path := folder / "m.onnx").write_bytes(data)
    model = suture.load(path)
    listing(model)
    with contextlib.suppress(suture.SutureError), contextlib.redirect_stdout(io.StringIO()):
        inspect(str(path))
    with contextlib.suppress(suture.SutureError):
        suture.save(suture.passes.Pipeline(_PASSES[seed % 2]).run(model), folder / "passed.onnx")
    with contextlib.suppress(suture.SutureError):
        of = [tensor.name for tensor in model.graph.outputs[-1:]]
        gradient = suture.passes.Pipeline([suture.passes.Gradient(of, list(feed)[:1])]).run(model)
        if seed % 3 == 0 and not _may_never_end(model):
            (y,) = suture.compile(model).run(of, feed)
            seeds = {tensor.name: y for tensor in gradient.required_inputs}
            suture.compile(gradient).run(None, seeds | feed)
            return
    session = suture.compile(model)
    if not _may_never_end(model):
        session.run(None, feed)


def _may_never_end(model):
    """A Loop runs for as long as it says, which is no fault."""
    counts = [constant_of(node.operands[0]) for node in model.graph.all_nodes() if node.kind == "Loop"]
    return any(count is None or count.dtype != "int64" or (count.values > 100).any() for count in counts)
