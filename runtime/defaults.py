"""The passes that run when the user names none."""

from ..passes import Pipeline, Simplify


def default_pipeline() -> Pipeline:
    return Pipeline([Simplify()])
