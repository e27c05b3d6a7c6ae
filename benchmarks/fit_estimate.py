"""Fits the figures in `passes/gpu/speeds.py` to kernel times from an H100, and checks them on runs that were left out.

Each line of `h100_kernels.jsonl` is a run. `work` is what `work_of` found in its HLO, compiled without a card. `ms` is
the sum of its kernels' times in a profile, without copies from the host, and `parts` splits that where the profile did.
The runs are Suture's at commit 4e10e47, and "trial": RoBERTa's step written by hand in JAX, in several designs. A name
has the batch, the length and the options. Every other run is fitted, and so are both of the Inception blocks.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import nnls

from suture.passes.gpu.speeds import H100, Fit, Speeds
from suture.runtime.compile.hlo import read_entry
from suture.runtime.compile.workload import launches

Run = Mapping[str, Any]
# For each kind of kernel: how many there are, and their milliseconds by the data sheet.
Work = Mapping[str, Sequence[float]]

RUNS = [json.loads(line) for line in Path(__file__).with_name("h100_kernels.jsonl").read_text().splitlines()]


def work_of(hlo: str) -> Work:
    work: dict[str, Any] = {}
    for launch in launches(read_entry(hlo)):
        kind = H100.kind_of(launch)
        work[kind] = work.get(kind, 0) + np.array([launch.repeats, 1e3 * H100.ideal_seconds(launch)])
    return {kind: [int(count), round(ms, 4)] for kind, (count, ms) in sorted(work.items())}


def estimated_ms(work: Work, speeds: Speeds) -> float:
    return sum(np.dot(speeds.fits[kind], [1e3 * count, ms]) for kind, (count, ms) in work.items())


def fit(runs: Sequence[Run]) -> Speeds:
    """Least squares on each run's time and on its parts, all relative to the run's time."""
    kinds = sorted({kind for run in runs for kind in run["work"]})
    terms, shares = [], []
    for run in runs:
        for among, ms in [(kinds, run["ms"]), *((names.split(","), ms) for names, ms in run["parts"].items())]:
            terms.append(np.ravel([run["work"].get(k, (0, 0)) if k in among else (0, 0) for k in kinds]) / run["ms"])
            shares.append(ms / run["ms"])
    # One run cannot tell a launch's time from the slowdown. A slight pull to 3 microseconds and 1.5 settles those.
    pull = 0.01 * np.diag(np.tile([1 / 3e-3, 1 / 1.5], len(kinds)))
    figures = nnls(np.vstack([terms, pull]), np.append(shares, [0.01] * len(pull)))[0].reshape(-1, 2)
    fits = {
        kind: Fit(float(f"{ms / 1e3:.1e}"), round(float(slowdown), 2)) for kind, (ms, slowdown) in zip(kinds, figures)
    }
    return dataclasses.replace(H100, fits=fits)


def main() -> None:
    speeds = fit([run for run in RUNS if run["fitted"]])
    for kind, figures in speeds.fits.items():
        print(f'"{kind}": Fit{tuple(figures)},')
    print(f"\n{'run':<70}{'':<10}{'measured':>10}{'estimate':>10}{'error':>8}")
    for run in sorted(RUNS, key=lambda run: not run["fitted"]):
        ms, role = estimated_ms(run["work"], speeds), "fitted" if run["fitted"] else "left out"
        print(f"{run['run']:<70}{role:<10}{run['ms']:>10.2f}{ms:>10.2f}{ms / run['ms'] - 1:>+8.0%}")


if __name__ == "__main__":
    main()
