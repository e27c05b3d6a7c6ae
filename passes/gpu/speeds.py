"""How long a card takes over a kernel. The estimate of a compiled call and the stream planner both ask here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Launch:
    """A kernel or a library call.

    Attributes:
        kind: "elementwise", "reduction", "product", "convolution", "attention" or "attention gradient".
        moved: The bytes that it reads and writes.
        flops: For the first two kinds, the scalar instructions.
        dtype: What the other kinds multiply, as HLO names it, or "tf32".
        depth: The length of the columns that it sums. Few threads share one, so a narrow sum leaves the card waiting.
        repeats: How often the loops around it run.
    """

    kind: str
    moved: float
    flops: float = 0
    dtype: str = ""
    depth: int = 0
    repeats: int = 1


class Fit(NamedTuple):
    """A kind of kernel takes `launch_seconds`, and then `slowdown` times as long as the data sheet allows."""

    launch_seconds: float
    slowdown: float


@dataclass(frozen=True)
class Speeds:
    """A card's data sheet, and how near to it each kind of kernel was measured to come.

    Attributes:
        flops: A second's arithmetic by the type that is multiplied. "" is for any other instruction.
        depth_seconds: The least that each row adds to a sum of columns.
    """

    bytes_per_second: float
    flops: Mapping[str, float]
    depth_seconds: float
    fits: Mapping[str, Fit]

    def kind_of(self, launch: Launch) -> str:
        """Products and convolutions that cannot use the tensor cores have fits of their own."""
        is_plain = launch.dtype and self.flops.get(launch.dtype, 0) <= self.flops["f32"]
        return f"plain {launch.kind}" if is_plain else launch.kind

    def ideal_seconds(self, launch: Launch) -> float:
        arithmetic = launch.flops / self.flops.get(launch.dtype, self.flops[""])
        return launch.repeats * max(launch.moved / self.bytes_per_second, arithmetic, launch.depth * self.depth_seconds)

    def busy_seconds(self, launch: Launch) -> float:
        return self.fits[self.kind_of(launch)].slowdown * self.ideal_seconds(launch)

    def seconds(self, launch: Launch) -> float:
        return launch.repeats * self.fits[self.kind_of(launch)].launch_seconds + self.busy_seconds(launch)


H100 = Speeds(
    bytes_per_second=3.35e12,
    flops={"": 33.5e12, "f32": 67e12, "f64": 67e12, "tf32": 495e12, "bf16": 989e12, "f16": 989e12}
    | dict.fromkeys(("s8", "f8e4m3fn", "f8e5m2"), 1979e12),
    depth_seconds=2.4e-9,
    # As `python -m benchmarks.fit_estimate` prints them.
    fits={
        "attention": Fit(4.8e-6, 1.91),
        "attention gradient": Fit(1.1e-5, 2.02),
        "convolution": Fit(3.1e-6, 1.95),
        "elementwise": Fit(6.3e-7, 1.28),
        "plain convolution": Fit(1.8e-5, 2.41),
        "plain product": Fit(9.9e-6, 1.81),
        "product": Fit(3.7e-6, 1.43),
        "reduction": Fit(1.2e-6, 1.23),
    },
)
