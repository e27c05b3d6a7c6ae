"""What a GPU executable does, read from its scheduled HLO."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n|\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\(([^)\n]*)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_CALLED = re.compile(r"\b(?:to_apply|calls|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NO_KERNEL = {
    *("add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"),
    *("async-done", "call-done", "copy-done", "fusion-done"),
}
_CALLS = {"async-start", "call", "call-start", "conditional", "while"}
_HOST_TRANSFERS = {"conditional", "infeed", "outfeed", "recv", "send"}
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


class Array(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) / 8


@dataclass(eq=False)
class Instruction:
    """`results` are the arrays that it gives, `text` its attributes, and `called` the computations that it runs."""

    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    text: str
    called: list["Computation"]

    def attribute(self, pattern: str) -> str:
        """What the pattern's group finds in the attributes, or nothing."""
        found = re.search(pattern, self.text)
        return found[1] if found else ""

    @property
    def target(self) -> str:
        """The library function that it calls, if any."""
        return self.attribute(r'custom_call_target="_*([^"]*)"') if self.opcode == "custom-call" else ""

    @property
    def is_control_flow(self) -> bool:
        return self.opcode in _CALLS

    @property
    def needs_host(self) -> bool:
        is_open_loop = self.opcode == "while" and "known_trip" not in self.text
        return is_open_loop or self.opcode in _HOST_TRANSFERS or "callback" in self.target

    @property
    def is_launch(self) -> bool:
        return not (self.is_control_flow or self.needs_host or self.opcode in _NO_KERNEL)


class Computation(NamedTuple):
    instructions: list[Instruction]
    root: Instruction


def read_entry(hlo: str) -> Computation:
    """The computation that a module runs. Its text has each computation before those that call it."""
    computations: dict[str, Computation] = {}
    for is_entry, title, body in _COMPUTATION.findall(hlo):
        named: dict[str, Instruction] = {}
        for is_root, name, types, opcode, operands, text in _INSTRUCTION.findall(body):
            arrays = [
                Array(dtype, tuple(map(int, filter(None, dims.split(","))))) for dtype, dims in _ARRAY.findall(types)
            ]
            read = [named[operand] for operand in _NAME.findall(operands)]
            called = [computations[each] for each in _NAME.findall(" ".join(_CALLED.findall(text)))]
            named[name] = Instruction(name, opcode, arrays, read, text, called)
            if is_root:
                root = named[name]
        computations["" if is_entry else title] = Computation(list(named.values()), root)
    return computations[""]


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
    def of(cls, entry: Computation) -> "Schedule":
        schedule = cls()
        schedule._count(entry)
        return schedule

    def _count(self, computation: Computation) -> None:
        in_flight: dict[Instruction, str] = {}
        for step in computation.instructions:
            if step.opcode.endswith("-start") and (stream := step.attribute(r'_xla_stream_annotation="(\d+)"')):
                in_flight[step] = stream
                self.streams = max(self.streams, len(set(in_flight.values())))
            elif step.opcode.endswith("-done"):
                in_flight.pop(step.operands[0], None)
            self.host_round_trips += step.needs_host
            if step.is_control_flow:
                for called in step.called:
                    self._count(called)
            elif step.is_launch and step.target:
                self.library_calls[step.target] += 1
            elif step.is_launch:
                self.kernels += 1
