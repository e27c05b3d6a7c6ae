"""What compiling for a GPU has shown."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax

from .cards import Card
from .hlo import Schedule, count_cuda_graphs


@dataclass(frozen=True)
class CompileReport:
    """A call's kernels and memory. A real card also tunes its kernels, so its figures differ a little.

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
    hlo: str = field(repr=False)

    @classmethod
    def of(cls, executable: jax.stages.Compiled, card: Card, dump: Path) -> "CompileReport":
        hlo = executable.as_text() or ""
        memory: Any = executable.memory_analysis()
        schedule = Schedule.read(hlo)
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
            hlo,
        )

    @classmethod
    def in_turn(cls, turns: Sequence[tuple["CompileReport", int]]) -> "CompileReport":
        """For executables that run one after another, each with the bytes that lie idle on the card meanwhile."""
        parts = [part for part, _ in turns]
        arguments = parts[0].argument_bytes + turns[0][1]
        peak = max(part.peak_bytes + idle for part, idle in turns)
        counts = ("kernels", "cuda_graphs", "uncaptured_launches", "host_round_trips")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in counts}
        return replace(
            parts[-1],
            library_calls=dict(sorted(sum((Counter(part.library_calls) for part in parts), Counter[str]()).items())),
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
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes

    @property
    def fits(self) -> bool:
        """Whether the peak is within the three quarters of the card that JAX allows itself by default."""
        return self.peak_bytes <= self.device_memory_bytes * 3 // 4

    def to_dict(self) -> dict[str, Any]:
        figures = {name: value for name, value in vars(self).items() if name != "hlo"}
        return {**figures, "peak_bytes": self.peak_bytes, "fits": self.fits}

    def __str__(self) -> str:
        calls = ", ".join(f"{count} {name}" for name, count in self.library_calls.items())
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
        }
        return "\n".join(f"{name:<18}{value}" for name, value in rows.items())

    def _verdict(self) -> str:
        if self.fits:
            return "yes"
        share = self.peak_bytes / self.device_memory_bytes
        return "only with XLA_CLIENT_MEM_FRACTION=0.97" if share <= 0.97 else "no"


def _size(count: int) -> str:
    unit, scale = next(pair for pair in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 0)) if count >= pair[1])
    return f"{count / (scale or 2**10):.1f} {unit}"
