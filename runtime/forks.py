"""Refuses work in a process that was forked after JAX had started. XLA's threads stay behind, so it would hang."""

import os

from ..graph.errors import SutureError
from ..lowering.compat import internals

_has_started = False
_is_forked = False


class ForkError(SutureError):
    """The process is a fork of one in which JAX was running."""


def refuse_after_fork() -> None:
    """To be called before any lock is taken: one that another thread held during the fork is held for ever."""
    if _is_forked:
        raise ForkError(
            "this process was forked after JAX had started, and cannot use it. Make sessions and trainers only after "
            "the fork (with gunicorn, leave out --preload), or start workers afresh: "
            "multiprocessing.get_context('spawn'), or DataLoader(multiprocessing_context='spawn')"
        )


def _before_fork() -> None:
    global _has_started
    _has_started = _has_started or internals.jax_has_started()  # this takes a lock, so the child cannot ask


def _in_child() -> None:
    global _is_forked
    _is_forked = _has_started


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
