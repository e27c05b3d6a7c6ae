"""The main benchmark's results as a table and a plot: `python -m benchmarks.report results.jsonl plot.png`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .workloads import WORKLOADS, Workload

Record = dict[str, Any]


def table(records: list[Record]) -> str:
    speed = ["| workload | Suture, ms | peers, ms | ratio | goal |", "| --- | --- | --- | --- | --- |"]
    costs = [
        "| workload | peak MB: Suture, least peer | first step, s: Suture, `torch.compile` | ratio (goal 4x) "
        "| all steps with their compiles, s: Suture, fastest peer |",
        "| --- | --- | --- | --- | --- |",
    ]
    for workload, own, peers in _rows(records):
        times = ", ".join(f"{name} {_milliseconds(peer)}" for name, peer in peers.items())
        speed.append(
            f"| {workload.title} | {_milliseconds(own)} | {times} | {_ratio(own, peers):.2f}x | {workload.goal}x |"
        )
        if workload.trains:
            memory = f"{own['peak_bytes'] / 1e6:,.0f}, {min(peer['peak_bytes'] for peer in peers.values()) / 1e6:,.0f}"
            first = [each["first_step_seconds"] for each in (own, peers.get("torch-compile")) if each]
            cold = (
                ", ".join(f"{seconds:.1f}" for seconds in first)
                + " | "
                + (f"{first[1] / first[0]:.1f}x" if first[1:] else "")
            )
            whole = f"{own['all_seconds']:.0f}, {min(peer['all_seconds'] for peer in peers.values()):.0f}"
            costs.append(
                f"| {workload.title} | {memory} | {cold} | {whole} ({own['steps']} steps, {own['compiles']} compiled) |"
            )
    return "\n".join([*speed, "", *costs])


def plot(records: list[Record], path: str) -> None:
    from matplotlib.figure import Figure

    rows = list(_rows(records))[::-1]
    figure = Figure(figsize=(8, 0.9 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    titles, ratios = [workload.title for workload, _, _ in rows], [_ratio(own, peers) for _, own, peers in rows]
    axes.barh(titles, ratios, 0.62, color=["#2a7f9e" if ratio >= 1 else "#c8643c" for ratio in ratios])
    for title, ratio in zip(titles, ratios, strict=True):
        axes.text(0.04, title, f"{ratio:.2f}x", color="white", verticalalignment="center")
    axes.scatter([workload.goal for workload, _, _ in rows], titles, s=250, c="black", marker="|", label="goal")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_xlabel(f"the fastest peer's time over Suture's ({records[0]['device'].upper()}, float32)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def _rows(records: list[Record]) -> Iterator[tuple[Workload, Record, dict[str, Record]]]:
    for name, workload in WORKLOADS.items():
        results = {record["contender"]: record for record in records if record["workload"] == name}
        if len(results) > 1:
            yield workload, results.pop("suture"), results


def _ratio(own: Record, peers: dict[str, Record]) -> float:
    return min(peer["seconds"] for peer in peers.values()) / own["seconds"]


def _milliseconds(record: Record) -> str:
    return f"{record['seconds'] * 1000:,.{0 if record['seconds'] >= 0.02 else 2}f}"


if __name__ == "__main__":
    loaded = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    print(table(loaded))
    plot(loaded, sys.argv[2])
