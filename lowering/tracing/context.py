"""What a rule can ask of the trace that it runs in."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ...graph import Node
from ...graph.errors import InputError
from ..compat import HAS_FAULTY_REDUCTIONS, internals

# A JAX array or tracer, or a NumPy array where the value is known while tracing.
Array = Any
MAX_KNOWN_SIZE = 1 << 24
# Far more than any device holds, and well short of where XLA's count of bytes overflows and it kills the process.
MAX_SIZE = 1 << 48


@dataclass(frozen=True)
class Target:
    """What an executable is being traced for. Rules ask this, and never the devices of the machine that compiles.

    Attributes:
        compute_capability: That of an NVIDIA card, such as 9.0; zero for any other device.
        has_cudnn: Whether the executable may call cuDNN's own operations.
        is_callers: Whether a caller's `jax.jit` compiles it, without Suture's options for XLA.
    """

    platform: str = "cpu"
    precision: str = "float32"
    compute_capability: float = 0
    has_cudnn: bool = False
    is_callers: bool = False

    @classmethod
    def of(cls, device: Any, precision: str) -> "Target":
        """For a device that is there, or one that is only compiled for."""
        capability = str(getattr(device, "compute_capability", ""))
        if not capability[:1].isdecimal():  # AMD's is a name
            return cls(device.platform, precision)
        return cls(device.platform, precision, float(capability), internals.has_cudnn())

    @property
    def has_cudnn_attention(self) -> bool:
        return self.has_cudnn and self.compute_capability >= 8

    @property
    def fused_attention_types(self) -> tuple[str, ...]:
        return ("bfloat16", "float16") if self.has_cudnn_attention else ()

    @property
    def packs_attention(self) -> bool:
        """Whether attention over several sequences in a row costs less than moving their rows apart for it."""
        return self.platform == "gpu"

    @property
    def compiles_each_kernel(self) -> bool:
        """Whether a compile's time goes by the number of different kernels."""
        return self.platform == "gpu"

    @property
    def has_streams(self) -> bool:
        return self.platform == "gpu"

    @property
    def divides_exactly(self) -> bool:
        """Whether a float32 quotient is correctly rounded."""
        return self.platform == "cpu"

    @property
    def has_ragged_int8_products(self) -> bool:
        """Whether an int8 product is right whatever the length of its inner axis."""
        return self.platform == "cpu"

    @property
    def has_faulty_reductions(self) -> bool:
        return HAS_FAULTY_REDUCTIONS and self.is_callers and self.platform == "cpu"

    @property
    def needs_fusion_barriers(self) -> bool:
        """Whether XLA copies cheap ops into each of their readers without limit."""
        return self.platform == "cpu"


@dataclass
class Check:
    """A condition on data, tested by the executable. `message` has a `{}` for the offending value."""

    holds: Array
    found: Array
    message: str


class NeedsValue(Exception):
    """Tracing cannot go on until `value` has been computed. `kept` is work that the node need not do again."""

    def __init__(self, value: Array, node: Node, kept: Any = None) -> None:
        self.value = value
        self.node = node
        self.kept = kept


class NeedsSteps(Exception):
    """A node's subgraphs do not fit XLA's control flow. The host must call them, as executables of their own."""


@dataclass
class Trace:
    """The state of one trace.

    Attributes:
        key: The PRNG key of this run.
        checks: Collects the conditions that rules require. None where nobody could report a failure.
        answers: What an earlier piece of a cut graph has computed for this node, in the order that it asks.
        node: The node being lowered.
        nesting: That node, after those whose lowering it is part of.
        has_host: Whether whoever traces can act on NeedsSteps.
    """

    target: Target
    key: Array = None
    checks: list[Check] | None = None
    answers: list[tuple[np.ndarray, Any]] = field(default_factory=list)
    node: Node = field(default_factory=lambda: Node(""))
    nesting: tuple[Node, ...] = ()
    has_host: bool = False


_CURRENT: ContextVar[Trace] = ContextVar("trace")
_HOST = Trace(Target())


def current() -> Trace:
    return _CURRENT.get()


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[Trace]:
    # Left to itself, JAX would cut int64 to int32, and run float32 products as TF32 on a GPU.
    precision = "default" if trace.target.precision == "tf32" else "highest"
    token = _CURRENT.set(trace)
    try:
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision(precision),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            np.errstate(all="ignore"),
        ):
            yield trace
    finally:
        _CURRENT.reset(token)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Lets rules run on NumPy arrays, at a fraction of the cost of `tracing`."""
    token = _CURRENT.set(_HOST)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _CURRENT.reset(token)


def check_host_size(xp: Any, count: int) -> None:
    """Leaves a result of `count` elements to XLA, if it is too large to compute while tracing."""
    if xp is np and count > MAX_KNOWN_SIZE:
        raise MemoryError


def check_size(shape: Sequence[int]) -> None:
    sizes = [size for size in shape if isinstance(size, int) and size]  # under `jax.export` some are symbols
    if min(sizes, default=0) < 0 or math.prod(sizes) > MAX_SIZE:
        raise ValueError(f"it would make a tensor of shape {list(shape)}, which no device can hold")


def is_known(value: Array) -> bool:
    return isinstance(value, (np.ndarray, np.generic))


def is_traced(value: Array) -> bool:
    return isinstance(value, jax.core.Tracer)


def known(value: Array) -> np.ndarray:
    """`value` as a NumPy array. If it depends on data, the graph is cut and this node is lowered again afterwards."""
    return measured(value, None)[0]


def measured(size: Array, kept: Any) -> tuple[np.ndarray, Any]:
    """`known(size)` and `kept`. The integer arrays in `kept` cross the cut, so they are computed only once."""
    if not is_traced(size):
        return np.asarray(size), kept
    trace = current()
    if trace.answers:
        return trace.answers.pop(0)
    raise NeedsValue(size, trace.node, kept)


def require(holds: Array, message: str, found: Array = 0) -> None:
    """Makes the run fail with `message`, whose `{}` stands for the integer `found`, unless the scalar `holds`."""
    trace = current()
    message = trace.node.label.replace("{", "{{").replace("}", "}}") + ": " + message
    if not is_traced(holds):
        if not holds:
            raise InputError(message.format(found))
    elif trace.checks is not None:
        trace.checks.append(Check(holds, found, message))


def random_key(seed: float | None = None) -> Array:
    """A key for the current node. It changes from run to run, and follows the session's seed and the node's own."""
    return _folded(current().key, node_number(seed))


def node_number(seed: float | None) -> int:
    return zlib.crc32(f"{current().node.outputs[0].name}:{seed}".encode())


@contextlib.contextmanager
def in_iteration(index: Array) -> Iterator[None]:
    """Gives the random ops of a loop's body new numbers for each `index`."""
    trace = current()
    outer, trace.key = trace.key, jax.random.key_data(_folded(trace.key, index.astype(np.uint32)))
    try:
        yield
    finally:
        trace.key = outer


def _folded(key: Array, number: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), number)
