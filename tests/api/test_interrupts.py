import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest

from tests.support import parse

# A lock that is waited for in C, with no look at signals, stands for XLA.
COMMAND = """
import contextlib, ctypes, sys, time, weakref
from suture.cli.interrupts import as_a_job, ending_on_ctrl_c
from suture.cli import interrupts
interrupts._SECONDS_TO_CLEAN_UP = interrupts._SECONDS_OF_ECHO = 0.3
work, saves = sys.argv[1], sys.argv[2] == "True"
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
with ending_on_ctrl_c(), as_a_job(saves=saves):
    try:
        libc.pthread_mutex_lock(mutex)
        print("ready", flush=True)
        if work == "collecting":
            kept = weakref.ref(dropped := set(), lambda _: time.sleep(60))
            del dropped
        libc.pthread_mutex_lock(mutex) if work == "stuck" else time.sleep(60)
    finally:
        time.sleep(0.6 if saves else 0)
        print("cleaned up")
"""


@pytest.mark.parametrize(
    ("work", "saves", "signals", "printed"),
    [
        ("waiting", False, [signal.SIGINT], "cleaned up\n"),
        ("collecting", True, [signal.SIGINT], "cleaned up\n"),
        ("stuck", False, [signal.SIGTERM], ""),
        ("waiting", True, [signal.SIGTERM], "cleaned up\n"),
        ("stuck", True, [signal.SIGINT, signal.SIGINT], ""),
    ],
)
def test_ctrl_c_always_ends_a_command(work, saves, signals, printed):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", COMMAND, work, str(saves)], **pipes)
    try:
        assert process.stdout.readline() == "ready\n"
        for number in signals:
            time.sleep(0.6 if saves else 0.2)
            assert process.poll() is None
            process.send_signal(number)
        out, errors = process.communicate(timeout=20)
    finally:
        process.kill()
    assert (process.returncode, out, "Traceback" in errors) == (130, printed, False)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.7, 1.2, 2, 3, 8])
def test_ctrl_c_ends_a_run_while_it_imports_compiles_or_loops_for_ever(seconds, tmp_path):
    model = parse(
        """g (float[1] x, bool go) => (float[1] y) {
            y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
                d = Identity(c)
                w = Sin(v)
            }>
        }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=np.ones(1, np.float32), go=True)
    code = "from suture.cli import main; print(flush=True); main()"
    line = [sys.executable, "-c", code, "run", tmp_path / "model.onnx", "--inputs", tmp_path / "in.npz"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        process.stdout.readline()
        time.sleep(seconds)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
