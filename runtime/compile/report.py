"""What compiling for a GPU has shown."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from .cards import Card
from .hlo import Schedule, count_cuda_graphs, read_entry
from .workload import launches

_PARTS = {
    "product": "products",
    "convolution": "convolutions",
    "attention": "attention",
    "attention gradient": "attention",
    "reduction": "reductions",
    "elementwise": "other kernels",
}


@dataclass(frozen=True)
class CompileReport:
    """A call's kernels, memory and estimated time. A real card also tunes its kernels, so its figures differ a little.

    Attributes:
        kernels: The kernels that XLA generated.
        library_calls: The calls of cuBLAS and cuDNN, by name.
        streams: The most branches that are in flight together.
        cuda_graphs: The stretches of kernels that are launched as one. XLA does not capture a convolution.
        uncaptured_launches: The launches outside those.
        host_round_trips: Callbacks, and conditions that the host must read in the middle of a run.
        argument_bytes: Weights, optimizer state and inputs.
        output_bytes: The results that do not reuse an argument's memory.
        temporary_bytes: Activations and workspace.
        flops: The arithmetic of the products, convolutions and attentions.
        moved_bytes: What all the kernels read and write.
        estimated_ms_by_kind: The parts of `estimated_ms`.
        hlo: The optimized HLO, in the order that it runs.
    """

    device: str
    kernels: int
    library_calls: dict[str, int]
    streams: int
    cuda_graphs: int
    uncaptured_launches: int
    host_round_trips: int
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    device_memory_bytes: int
    flops: int
    moved_bytes: int
    estimated_ms_by_kind: dict[str, float]
    hlo: str = field(repr=False)

    @classmethod
    def of(cls, executable: jax.stages.Compiled, card: Card, dump: Path) -> "CompileReport":
        hlo = executable.as_text() or ""
        memory: Any = executable.memory_analysis()
        entry = read_entry(hlo)
        schedule, seconds = Schedule.of(entry), dict.fromkeys(_PARTS.values(), 0.0)
        work = list(launches(entry))
        for each in work:
            seconds[_PARTS[each.kind]] += card.speeds.seconds(each)
        return cls(
            card.device.device_kind,
            schedule.kernels,
            dict(sorted(schedule.library_calls.items())),
            schedule.streams,
            *count_cuda_graphs(dump),
            schedule.host_round_trips,
            memory.argument_size_in_bytes,
            memory.output_size_in_bytes - memory.alias_size_in_bytes,
            memory.temp_size_in_bytes,
            card.memory_bytes,
            round(sum(each.repeats * each.flops for each in work if each.dtype)),
            round(sum(each.repeats * each.moved for each in work)),
            {part: 1e3 * time for part, time in seconds.items() if time},
            hlo,
        )

    @classmethod
    def in_turn(cls, turns: Sequence[tuple["CompileReport", int]]) -> "CompileReport":
        """For executables that run one after another, each with the bytes that lie idle on the card meanwhile."""
        parts = [part for part, _ in turns]
        arguments = parts[0].argument_bytes + turns[0][1]
        peak = max(part.peak_bytes + idle for part, idle in turns)
        counts = ("kernels", "cuda_graphs", "uncaptured_launches", "host_round_trips", "flops", "moved_bytes")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in counts}
        return replace(
            parts[-1],
            library_calls=dict(sorted(_added(part.library_calls for part in parts).items())),
            estimated_ms_by_kind=_added(part.estimated_ms_by_kind for part in parts),
            streams=max(part.streams for part in parts),
            argument_bytes=arguments,
            temporary_bytes=peak - arguments - parts[-1].output_bytes,
            hlo="\n".join(part.hlo for part in parts),
            **totals,
        )

    @property
    def launches(self) -> int:
        """Kernels and library calls together."""
        return self.kernels + sum(self.library_calls.values())

    @property
    def estimated_ms(self) -> float:
        """An estimate of the kernels' time, one after another. It leaves out the host, and what streams overlap."""
        return sum(self.estimated_ms_by_kind.values())

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool:
        """Whether the peak is within the three quarters of the card that JAX allows itself by default."""
        return self.peak_bytes <= self.device_memory_bytes * 3 // 4

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "hlo"}
        return {**figures, "peak_bytes": self.peak_bytes, "fits": self.fits, "estimated_ms": self.estimated_ms}

    def __str__(self) -> str:
        calls = ", ".join(f"{count} {name}" for name, count in self.library_calls.items())
        times = ", ".join(f"{kind} {ms:.2f}" for kind, ms in self.estimated_ms_by_kind.items())
        rows = {
            "device": self.device,
            "kernels": self.kernels,
            "library calls": f"{self.launches - self.kernels} ({calls})" if calls else 0,
            "streams": self.streams,
            "CUDA graphs": f"{self.cuda_graphs}, and {self.uncaptured_launches} launches outside them",
            "host round trips": self.host_round_trips,
            "peak memory": f"{_size(self.peak_bytes)} (arguments {_size(self.argument_bytes)}, "
            f"outputs {_size(self.output_bytes)}, temporaries {_size(self.temporary_bytes)})",
            "fits": f"{self._verdict()}; the card has {_size(self.device_memory_bytes)}",
            "work": f"{self.flops / 1e9:,.1f} GFLOP, and {_size(self.moved_bytes)} moved",
            "estimated time": f"{self.estimated_ms:.2f} ms in kernels" + (f" ({times})" if times else ""),
        }
        return "\n".join(f"{name:<18}{value}" for name, value in rows.items())

    def _verdict(self) -> str:
        if self.fits:
            return "yes"
        share = self.peak_bytes / self.device_memory_bytes
        return "only with XLA_CLIENT_MEM_FRACTION=0.97" if share <= 0.97 else "no"


def _added(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return dict(sum(map(Counter, tables), Counter[str]()))


def _size(count: int) -> str:
    unit, scale = next(pair for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 0)) if count >= pair[1])
    return f"{count / (scale or 2**10):.1f} {unit}"
