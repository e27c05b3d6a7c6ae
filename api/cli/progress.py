"""Shows that long work is going on."""

from contextlib import AbstractContextManager
from typing import Any


def working(message: str) -> AbstractContextManager[Any]:
    """A spinner on a terminal's standard error, and nothing in a pipe."""
    from rich.console import Console

    return Console(stderr=True).status(message)
