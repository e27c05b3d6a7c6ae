"""What a dispatcher hands an executor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...lowering import Program
from .checks import HostChecks

Arrays = Mapping[str, Any]


@dataclass(slots=True)
class Call:
    """A program, and what to feed it.

    Attributes:
        checks: Those of the program's checks that the host can make, if calls run ahead of it.
        crop: Gives the program's outputs their true shapes, in place. With True, it leaves those on the host.
        unpadded: Makes the same call with no padding, whose errors give the caller's own sizes.
    """

    program: Program
    feed: Arrays
    checks: HostChecks | None = None
    crop: Callable[[dict[str, Any], bool], None] | None = None
    unpadded: Callable[[], Call] | None = None


# Compiles what a call would run, and runs nothing.
Warm = Callable[[Call], Any]
