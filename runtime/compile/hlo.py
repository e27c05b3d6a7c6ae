"""What a GPU executable does, read from its scheduled HLO."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n|\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLED = re.compile(r"\b(?:to_apply|calls|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NO_KERNEL = {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"),
    *("async-done", "call-done", "copy-done", "fusion-done"),
}
_CALLS = {"async-start", "call", "call-start", "conditional", "while"}
_HOST_TRANSFERS = {"infeed", "outfeed", "recv", "send"}
_NO_LAUNCH = {"AsyncDone", "AsyncStart", "Sequential"}


def count_cuda_graphs(dump: Path) -> tuple[int, int]:
    """From XLA's dump: the CUDA graphs that a run launches, and the launches that are outside any."""
    # The listing after the capture has the longer name, and is written only if something was captured.
    listing = max(dump.glob("*thunk_sequence*.txt"), key=lambda path: len(path.name), default=None)
    graphs, outside, captured_at = 0, 0, None
    for indent, kind in re.findall(r"^( *)\d+: k(\w+)", listing.read_text() if listing else "", re.MULTILINE):
        if captured_at is None or len(indent) <= captured_at:
            captured_at = len(indent) if kind == "CommandBuffer" else None
            graphs += captured_at is not None
            outside += captured_at is None and kind not in _NO_LAUNCH
    return graphs, outside


@dataclass
class Schedule:
    """Counts for one run. The body of a loop, and each branch of a conditional, counts once.

    Attributes:
        kernels: The kernels that XLA generated.
        library_calls: The calls of cuBLAS and cuDNN, by name.
        streams: The most branches that are in flight together; 1 where nothing overlaps.
        host_round_trips: Callbacks, and conditions that the host reads in order to go on.
    """

    kernels: int = 0
    library_calls: Counter[str] = field(default_factory=Counter)
    streams: int = 1
    host_round_trips: int = 0

    @classmethod
    def read(cls, hlo: str) -> "Schedule":
        found = _COMPUTATION.findall(hlo)
        schedule = cls()
        schedule._count(next(name for entry, name, _ in found if entry), {name: body for _, name, body in found})
        return schedule

    def _count(self, computation: str, bodies: dict[str, str]) -> None:
        in_flight: dict[str, str] = {}
        for name, opcode, rest in _INSTRUCTION.findall(bodies[computation]):
            if opcode.endswith("-start") and (stream := re.search(r'_xla_stream_annotation="(\d+)"', rest)):
                in_flight[name] = stream[1]
                self.streams = max(self.streams, len(set(in_flight.values())))
            elif opcode.endswith("-done"):
                in_flight.pop(re.findall(r"%([\w.-]+)", rest)[0], None)
            if opcode in _CALLS:
                self.host_round_trips += opcode == "conditional" or (opcode == "while" and "known_trip" not in rest)
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(rest))):
                    self._count(called, bodies)
            elif opcode == "custom-call":
                target = re.findall(r'custom_call_target="([^"]*)"', rest)[0]
                if "callback" in target:
                    self.host_round_trips += 1
                else:
                    self.library_calls[target.strip("_")] += 1
            elif opcode in _HOST_TRANSFERS:
                self.host_round_trips += 1
            elif opcode not in _NO_KERNEL:
                self.kernels += 1
