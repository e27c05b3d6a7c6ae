"""Ctrl-C ends a command with the status 130, whatever it is doing.

Python sees a signal only between its own instructions, and XLA may not return to it for long, or ever. So a thread
hears of each signal too, and ends the process if the command does not.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

_STATUS = 130
_SECONDS_TO_CLEAN_UP = 2.0
_SECONDS_TO_RETRY = 0.01
_SECONDS_OF_ECHO = 1.0  # a wrapper may pass on a signal that the terminal has already sent to all

_has_work_to_save = threading.Event()


@contextlib.contextmanager
def ending_on_ctrl_c() -> Iterator[None]:
    """Around a whole command, in the main thread."""
    heard, teller = socket.socketpair()
    teller.setblocking(False)
    pressed: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        if pressed:  # the command is cleaning up already
            return
        pressed.append(number)
        if not _has_work_to_save.is_set() and _is_importing(frame):  # an exception there can abort the process
            _exit()
        raise KeyboardInterrupt

    def try_again(lost: Any) -> None:
        """Python drops an exception that is raised in a finalizer, or in a callback of its collector."""
        if not (pressed and lost.exc_type is KeyboardInterrupt):
            return report(lost)
        pressed.clear()
        threading.Timer(_SECONDS_TO_RETRY, os.kill, (os.getpid(), signal.SIGINT)).start()

    watcher = threading.Thread(target=_watch, args=(heard,), name="suture-ctrl-c", daemon=True)
    with heard, teller, _handled(signal.SIGINT, interrupt):
        previous = signal.set_wakeup_fd(teller.fileno())
        report, sys.unraisablehook = sys.unraisablehook, try_again
        watcher.start()
        try:
            yield
        except BaseException as error:
            if pressed and isinstance(error, SystemExit) and isinstance(error.code, str):
                print(error.code, file=sys.stderr)  # such as a checkpoint that could not be saved
            raise
        finally:
            if pressed:
                _exit()
            signal.set_wakeup_fd(previous)
            sys.unraisablehook = report
            teller.shutdown(socket.SHUT_WR)
            watcher.join()


@contextlib.contextmanager
def as_a_job(*, saves: bool) -> Iterator[None]:
    """Takes a scheduler's SIGTERM as Ctrl-C. If the job `saves`, it has time for that until Ctrl-C comes again."""
    if saves:
        _has_work_to_save.set()
    try:
        with _handled(signal.SIGTERM, lambda *_: None):  # `_watch` acts on it
            yield
    finally:
        _has_work_to_save.clear()


@contextlib.contextmanager
def _handled(number: int, handler: "signal._HANDLER") -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def _watch(heard: socket.socket) -> None:
    first = None
    with contextlib.suppress(TimeoutError):
        while True:
            if not (numbers := heard.recv(1)):
                return
            if numbers[0] == signal.SIGTERM and first is None:
                os.kill(os.getpid(), signal.SIGINT)
            elif numbers[0] == signal.SIGINT and first is None:
                first = time.monotonic()
                if _has_work_to_save.is_set():
                    os.write(2, b"\nfinishing the step and saving; press Ctrl-C again to stop at once\n")
                else:
                    heard.settimeout(_SECONDS_TO_CLEAN_UP)
            elif numbers[0] == signal.SIGINT and first is not None and time.monotonic() > first + _SECONDS_OF_ECHO:
                break
    _exit(flush=False)  # the main thread may be stuck in a write


def _is_importing(frame: FrameType | None) -> bool:
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame))


def _exit(flush: bool = True) -> NoReturn:
    """Skips Python's own shutdown, which crashes while XLA compiles, and waits while it runs."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if flush:
            sys.stdout.flush()
            sys.stderr.flush()
        if os.isatty(2):
            os.write(2, b"\x1b[?25h")  # a progress bar hides the cursor
    os._exit(_STATUS)
