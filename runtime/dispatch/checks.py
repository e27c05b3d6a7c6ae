"""How a call that returns before it ends stays safe: the host checks what it can, and reads the rest one call later."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ...lowering import Target
from ...lowering.specialize.static import InputChecks
from ...lowering.tracing.program import Verdicts
from ..compile.compiler import Compiler


class HostChecks:
    """The checks that follow from a call's inputs alone, as a small executable for the CPU."""

    def __init__(self, checks: InputChecks) -> None:
        self._checks = checks
        self._compiler = None
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS can leave the CPU out
            self._compiler = Compiler(jax.local_devices(backend="cpu")[0], Target(), borrows=False)

    def start(self, feed: Mapping[str, Any]) -> Callable[[], bool]:
        """Runs them on another core, while this one plans the batch.

        The result raises if one has failed, and otherwise tells whether they were all that the program has.
        """
        checks, arrays = self._checks, [feed[name] for name in self._checks.inputs]
        if not checks.messages:
            return lambda: checks.are_all
        kinds = set(map(type, arrays)) - {np.ndarray}
        if self._compiler is not None and kinds == {jax.ShapeDtypeStruct}:  # a call is being compiled ahead
            self._compiler.executables.get(None, self._compiler.compile, checks.table, (arrays,))
        if self._compiler is None or kinds:
            return lambda: False
        verdicts = Verdicts(self._compiler.call(None, checks.table, arrays), checks.messages)

        def finish() -> bool:
            verdicts.raise_if_failed()
            return checks.are_all

        return finish


class InFlight:
    """The review of the newest call, put off until the next has been launched. So the card always has work queued."""

    def __init__(self) -> None:
        self._review: Callable[[], Any] | None = None

    def follow_with(self, review: Callable[[], Any] | None, results: Any = None) -> None:
        """Takes a new call's review and `results`, then waits for the call before it, and reviews that."""
        earlier, self._review = self._review, review
        try:
            if earlier is not None:
                earlier()
        except BaseException:
            jax.block_until_ready(results)  # the caller gets nothing by which to tell when its inputs are free
            raise


class InFlightOfThread(InFlight, threading.local):
    """One request's error must not be raised in another's thread."""
