"""The passes that run when the user names none, and those that an option adds."""

from ..passes import Pipeline, Simplify
from ..passes.mixed_precision import HALF_TYPES, MixedPrecision


def default_pipeline() -> Pipeline:
    return Pipeline([Simplify()])


def pipeline_for(pipeline: Pipeline | str | None, precision: str) -> Pipeline:
    """The passes for a `pipeline=` and a `precision=`."""
    chosen = default_pipeline() if pipeline is None else Pipeline(pipeline)
    if precision not in HALF_TYPES:
        return chosen
    before, after = split_before(chosen, *MixedPrecision.not_after)
    return Pipeline([before, MixedPrecision(precision), after])


def split_before(pipeline: Pipeline, *names: str) -> tuple[Pipeline, Pipeline]:
    """The passes up to the first that has one of these names, and the rest."""
    first = next((k for k, step in enumerate(pipeline) if step.name in names), len(pipeline.passes))
    return Pipeline(pipeline.passes[:first]), Pipeline(pipeline.passes[first:])
