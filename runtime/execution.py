"""Runs a program to its end, one compiled piece at a time."""

import functools
from collections.abc import Mapping
from typing import Any

from ..lowering import Program
from ..lowering.program import Known, Progress
from .compiler import Compiler, signature


def execute(
    compiler: Compiler, program: Program, weights: Mapping[str, Any], inputs: Mapping[str, Any], key: Any = None
) -> dict[str, Any]:
    """The program's outputs. It is one executable unless a shape depends on data."""
    inputs = mark_known(program, inputs)
    arguments = [weights[tensor.name] for tensor in program.weights]
    advance = functools.partial(program.advance, compiler.target)
    progress = Progress()
    while True:
        piece = (program, signature(inputs, progress))
        progress, verdicts = compiler.call(piece, advance, arguments, inputs, key, progress)
        verdicts.raise_if_failed()
        if progress.position is None:
            return progress.values
        progress = progress.answered()


def mark_known(program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: Known(value) if name in program.known_inputs else value for name, value in inputs.items()}
