"""The options that sessions, trainers and `compile_for` share."""

import os
from typing import Any, TypedDict

import jax
import numpy as np

from ..graph.errors import OptionError, suggestion
from ..passes import Pipeline, Simplify
from ..passes.mixed_precision import HALF_TYPES, MixedPrecision
from .compile.compiler import Compiler
from .devices import Device, target_for
from .dispatch.executor import Executor
from .sharding import Placement, ShardRules


class Options(TypedDict, total=False):
    """How and where a model runs.

    Attributes:
        device: "cpu", "gpu", "gpu:1" or a JAX device. By default the GPU when there is one.
        precision: "float32", the default; "tf32" to let a GPU's products round their inputs; "bfloat16" or "float16".
        deterministic: Makes equal calls give the same bits, whatever calls came before.
        stream: A PyTorch or CuPy stream, or a raw handle, to order every run with. It is only borrowed.
        pipeline: The passes to run first, in place of the default ones.
        dump_dir: A folder for the graph after each pass, and for each executable's StableHLO and optimized HLO.
        seed: Seeds Dropout and the other random ops.
        mesh: Devices to split each batch over. With several hosts, each passes the whole batch.
        shard: Patterns for the weights to split over the mesh, or a `PartitionSpec` for each pattern.
    """

    device: str | Device | None
    precision: str
    deterministic: bool
    stream: Any
    pipeline: Pipeline | str | None
    dump_dir: str | os.PathLike[str] | None
    seed: int
    mesh: jax.sharding.Mesh | None
    shard: ShardRules


def executor_for(options: Options) -> Executor:
    """Checks the options, and returns what runs a model under them."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option {name!r}.{suggestion(name, Options.__annotations__)}")
    if not isinstance(seed := options.get("seed", 0), int | np.integer) or seed < 0:
        raise OptionError(f"seed must be an integer of at least 0; found {seed!r}")
    placement = Placement(options.get("device"), options.get("mesh"))
    target = target_for(placement.device, options.get("precision", "float32"))
    compiler = Compiler(placement.device, target, options.get("deterministic", False), options.get("dump_dir"))
    return Executor(compiler, placement)


def pipeline_for(pipeline: Pipeline | str | None, precision: str) -> Pipeline:
    """The passes for a `pipeline=` and a `precision=`."""
    chosen = Pipeline([Simplify()] if pipeline is None else pipeline)
    if precision not in HALF_TYPES:
        return chosen
    before, after = split_before(chosen, *MixedPrecision.not_after)
    return Pipeline([before, MixedPrecision(precision), after])


def split_before(pipeline: Pipeline, *names: str) -> tuple[Pipeline, Pipeline]:
    """The passes up to the first that has one of these names, and the rest."""
    first = next((k for k, step in enumerate(pipeline) if step.name in names), len(pipeline.passes))
    return Pipeline(pipeline.passes[:first]), Pipeline(pipeline.passes[first:])
