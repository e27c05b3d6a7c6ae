"""Runs the GPU tests and then the benchmarks, from a checkout that is not installed, offline, within a time limit."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parent.parent

_DESCRIBE = """import jax, onnx, sys
from suture.runtime.devices import choose_device
device = choose_device(None)
print(f"Python {sys.version.split()[0]}, jax {jax.__version__}, onnx {onnx.__version__}, on {device.device_kind}")
if device.platform != "gpu" and "--rehearse" not in sys.argv:
    sys.exit("JAX sees no GPU. To try this command on the CPU, add --rehearse.")
"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows of `python -m benchmarks.gpu`; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-results"), help="a folder for the log and the figures")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for what the machine lacks")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit for everything")
    parser.add_argument("--rehearse", action="store_true", help="allow a CPU, and keep the benchmarks small")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the running stage is stopped too
    deadline, output = time.monotonic() + arguments.seconds, arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    quick = ["--quick"] if arguments.rehearse else []
    with tempfile.TemporaryDirectory() as site, open(output / "log.txt", "a", buffering=1) as log:
        _copy_package(Path(site))
        runner = _Runner(site, log, deadline)
        wheels = sorted(arguments.wheels.resolve().glob("*.whl")) if arguments.wheels else []
        if wheels:
            runner.run("wheels", 0.1, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "-t", site, *wheels)
        if runner.run("machine", 0.3, "-c", _DESCRIBE, *(["--rehearse"] if arguments.rehearse else [])):
            runner.run("tests", 0.35, "-m", "pytest", "-v", "--tb=short", "-m", "gpu")
            runner.run("streams", 0.3, "-m", "benchmarks.streams", "--output", output / "streams.jsonl", *quick)
            peers = "benchmarks" if arguments.rehearse else "benchmarks.gpu"
            runner.run("peers", 1, "-m", peers, *arguments.rows, "--output", output / "peers.jsonl", *quick)
        runner.say(", ".join(f"{stage}: {outcome}" for stage, outcome in runner.outcomes.items()) + "\n")
    sys.exit(any(outcome != "passed" for outcome in runner.outcomes.values()))


def _copy_package(site: Path) -> None:
    """Lays the folders out as an install would, with no build tool."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in sorted(folders.items()):
        shutil.copytree(ROOT / folder, site.joinpath(*package.split(".")))


class _Runner:
    def __init__(self, site: str, log: TextIO, deadline: float) -> None:
        self.outcomes: dict[str, str] = {}
        self._log = log
        self._deadline = deadline
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "SUTURE_CACHE": "off",
        }

    def run(self, stage: str, share: float, *arguments: str | Path) -> bool:
        """Runs Python for at most `share` of the time that is left. What it has written by then stays."""
        started = time.monotonic()
        limit = max(self._deadline - started, 0) * share
        self.say(f"== {stage}\n")
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        ) as process:
            timer = threading.Timer(limit, _kill, [process.pid])
            timer.start()
            try:
                for line in process.stdout or ():
                    self.say(line)
                process.wait()
            finally:
                timer.cancel()
                _kill(process.pid)
        seconds = time.monotonic() - started
        self.outcomes[stage] = "passed" if not process.returncode else "out of time" if seconds >= limit else "failed"
        self.say(f"== {stage}: {self.outcomes[stage]} in {seconds:.0f} s\n")
        return not process.returncode

    def say(self, text: str) -> None:
        print(text, end="", flush=True)
        self._log.write(text)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
