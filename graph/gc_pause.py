"""Holds off Python's cycle collector, which would otherwise take up to half the time of building a large graph."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Also a decorator. Of blocks that nest or overlap, the first to begin starts the collector again."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()
