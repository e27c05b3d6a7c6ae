"""Makes a generated function a call in an XLA executable, with its tasks shared among XLA's own threads.

The thread that XLA calls posts its job on a board, and starts on the tasks. Helpers from XLA's pool join whichever jobs
they find there. The caller waits only for those that have joined, so a busy pool slows it and never blocks it.
"""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .....graph.processor import Processor, host_processor
from ....compat import ffi
from .code import I32, I64, VOID, Function, Value

# A job, on its caller's stack: the kernel; the addresses of the plan, the operands and the results; and its shares.
_KERNEL, _BUFFERS, _MAX_BUFFERS = 0, 8, 63
# A share is a run of tasks, and has a cache line: how many of them are taken, and how many threads have asked for it.
_SHARES, _MAX_SHARES, _CLAIMS = 512, 64, 8
# The board has a cache line with the number of helpers, and one for each place: a job's address, and its visitors.
_PLACES, _LINE, _VISITORS = 8, 64, 8
_FREE, _CLOSED = 0, 1
# Waking a thread takes longer than a small product, so a helper waits this many cycles for the next job.
LINGER_CYCLES = 150_000
_SPINS_BEFORE_YIELD = 2_000
# Less work than this does not repay one more thread.
_MIN_CYCLES_OF_A_THREAD = 10_000
# A thread's own memory, since no stack is sure to be this large. Its first line has the thread's last share.
_SCRATCH_BYTES = 2 << 20

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_lock = threading.Lock()
_names: dict[Hashable, str] = {}


class Kernel(Function):
    """The function that each thread of a job runs once.

    Attributes:
        buffers: The addresses of the operands, and then of the results.
        sizes: The integers that `launch` was given.
    """

    def __init__(self, name: str, buffers: int, sizes: int) -> None:
        super().__init__(name, 1)
        (self._job,), self._borrowed = self.arguments, _LINE
        plan, *self.buffers = (self.load(self._job + (_BUFFERS + 8 * k)) for k in range(1 + buffers))
        self._count, threads, *self.sizes = (self.load(plan + 8 * k) for k in range(2 + sizes))
        self._shares, self._own = threads.at_most(_MAX_SHARES), self.call(_scratch_of_thread())

    def scratch(self, size: int) -> Value:
        """Like `reserve`, for large buffers."""
        start, self._borrowed = self._borrowed, self._borrowed + -(-size // _LINE) * _LINE
        assert self._borrowed <= _SCRATCH_BYTES
        return self._own + start

    def tasks(self) -> Iterator[Value]:
        """A loop over the numbers of the tasks that this thread takes: those of one share, then what others have left.

        It asks first for the share that it had in the last job, whose results may still be in its cache.
        """
        last, tries, task = self.load(self._own) % self._shares, self.cell(0), self.cell(0)

        def share(turn: Value) -> tuple[Value, Value]:
            number = (last + turn) % self._shares
            return number, self._job + _SHARES + number * _LINE

        def is_claimed() -> Value:
            return (_add(self, share(self.load(tries))[1] + _CLAIMS, 1) > 0) & (self.load(tries) < self._shares)

        with self.as_long_as(is_claimed):
            self.store(tries, self.load(tries) + 1)
        first = self.load(tries)
        with self.when(self._shares > 1):
            self.store(self._own, share(first)[0])
        for turn in self.range(first, first + self._shares):
            number, taken = share(turn)
            start, stop = ((number + k) * self._count // self._shares for k in range(2))

            def take(start: Value = start, stop: Value = stop, taken: Value = taken) -> Value:
                self.store(task, start + _add(self, taken, 1))
                return self.load(task) < stop

            with self.when(start + _read(self, taken) < stop), self.as_long_as(take):
                yield self.load(task)


def processor() -> Processor:
    return host_processor()


def threads_for(cycles: float) -> int:
    return max(min(processor().cores, int(cycles / _MIN_CYCLES_OF_A_THREAD)), 1)


def launch(
    write: Callable[[Kernel, Any], None],
    variant: Hashable,
    operands: Sequence[Any],
    results: Any,
    sizes: Sequence[int],
    tasks: int,
    threads: int,
    over: Mapping[int, int] = {},
) -> Any:
    """Traces a call of the kernel that `write(kernel, variant)` writes. One variant serves all `sizes`.

    `over` has, for some of the operands, the result that shares its memory.
    """
    key = write, variant, len(operands) + len(jax.tree.leaves(results)), len(sizes)
    assert key[2] < _MAX_BUFFERS
    with _lock:
        if key not in _names:
            name = f"suture_{write.__name__.strip('_')}_{hashlib.sha256(repr(key[1:]).encode()).hexdigest()[:16]}"
            write(kernel := Kernel(name, *key[2:]), variant)
            handler = Function(f"{name}_handler", 1)
            handler.call(_runner(), handler.arguments[0], kernel.compiled())
            capsule = jax.ffi.pycapsule(ctypes.c_void_p(handler.compiled()))
            jax.ffi.register_ffi_target(name, capsule, platform="cpu")
            _names[key] = name
    plan = np.array([tasks, max(min(threads, tasks), 1), *sizes], np.int64).view(np.int32)  # which JAX never narrows
    aliases = {1 + operand: result for operand, result in over.items()}
    return jax.ffi.ffi_call(_names[key], results, vmap_method="sequential", input_output_aliases=aliases)(
        plan, *operands
    )


def unwritten(result: jax.ShapeDtypeStruct, number: int, awaited: Sequence[Any]) -> Any:
    """Memory with any contents, once `awaited` are computed. XLA would merge calls that had the same `number`."""
    return launch(_nothing, None, awaited, jax.ShapeDtypeStruct(result.shape, result.dtype), [number], 0, 1)


def _nothing(f: Kernel, _: None) -> None:
    pass


def _address(name: str) -> int | None:
    return ctypes.cast(getattr(_libc, name), ctypes.c_void_p).value


@functools.cache
def _scratch_of_thread() -> int:
    """A function that gives the same memory each time on one thread, which frees it as it ends."""
    _libc.pthread_key_create(ctypes.byref(key := ctypes.c_uint()), _libc.free)
    f = Function("scratch", 0)
    with f.when(f.call(_address("pthread_getspecific"), key.value).equals(0)):
        f.store(memory := f.call(_address("aligned_alloc"), _LINE, _SCRATCH_BYTES), 0)
        f.call(_address("pthread_setspecific"), key.value, memory)
    f.leave(f.call(_address("pthread_getspecific"), key.value))
    return f.compiled()


@functools.cache
def _runner() -> int:
    """`run(frame, kernel)`, which answers one of XLA's calls."""
    board = -(-_libc.calloc(_PLACES + 2, _LINE) // _LINE) * _LINE
    f = Function("run", 2)
    frame, kernel = f.arguments
    _answer_about_version(f, frame)
    job = f.reserve(_SHARES + _LINE * _MAX_SHARES)
    f.store(job + _KERNEL, kernel)
    slot = job + _BUFFERS
    for buffers in (frame + ffi.FRAME_ARGUMENTS, frame + ffi.FRAME_RESULTS):
        count = f.load(buffers + ffi.LIST_SIZE)
        for k in f.range(0, count):
            f.store(slot + 8 * k, f.load(f.load(f.load(buffers + ffi.LIST_ITEMS) + 8 * k) + ffi.BUFFER_DATA))
        slot += 8 * count
    helpers = f.load(f.load(job + _BUFFERS) + 8) - 1
    for share in f.range(0, (helpers + 1).at_most(_MAX_SHARES)):
        for field in (0, _CLAIMS):
            f.store(job + (_SHARES + field) + share * _LINE, 0)
    with f.when(helpers > 0):
        for place in _places(f, board):
            swap = f.builder.cmpxchg(f.pointer(place, I64), I64(_FREE), job.ir, "seq_cst")
            with f.when(Value(f, f.builder.extract_value(swap, 1))):
                _call_helpers(f, frame, board, helpers)
                f.call(kernel, job)
                _swap(f, place, _CLOSED)
                _wait_for_visitors(f, place)
                _swap(f, place, _FREE)
                f.leave()
    f.call(kernel, job)
    return f.compiled()


def _answer_about_version(f: Function, frame: Value) -> None:
    extension = f.load(frame + ffi.FRAME_EXTENSION)
    with f.when(extension > 0), f.when(f.load(extension + ffi.EXTENSION_TYPE, I32).equals(ffi.ASKS_FOR_METADATA)):
        metadata = f.load(extension + ffi.EXTENSION_METADATA)
        for offset, number in ffi.METADATA.items():
            f.store(metadata + offset, f.constant(number, I32))
        f.leave()


def _call_helpers(f: Function, frame: Value, board: int, wanted: Value) -> None:
    def call_xla(entry: int, *fields: Any) -> Value:
        """Its functions take a structure that starts with its size and with no extension."""
        request = f.reserve(size := 8 * (2 + len(fields)))
        for k, word in enumerate((size, 0, *fields)):
            f.store(request + 8 * k, word)
        return f.call(f.load(f.load(frame + ffi.FRAME_API) + entry), request)

    for _ in f.range(_read(f, board), wanted):
        _add(f, board, 1)
        error = call_xla(ffi.API_SCHEDULE, f.load(frame + ffi.FRAME_CONTEXT), _helper(board), 0)
        with f.when(error > 0):  # there is no pool
            _add(f, board, -1)
            call_xla(ffi.API_DESTROY_ERROR, error)


def _wait_for_visitors(f: Function, place: Value) -> None:
    spins = f.cell(0)
    with f.as_long_as(lambda: _read(f, place + _VISITORS) > 0):
        f.intrinsic("x86.sse2.pause", VOID)
        f.store(spins, f.load(spins) + 1)
        with f.when(f.load(spins) > _SPINS_BEFORE_YIELD):
            f.call(_address("sched_yield"))


def _helper(board: int) -> int:
    f = Function("help", 1)
    last_work, is_counted = f.cell(f.intrinsic("readcyclecounter", I64)), f.cell(1)
    with f.as_long_as(lambda: f.load(is_counted) > 0):
        # It signs off before its last look, so a job that counted on it is always seen.
        with f.when((f.intrinsic("readcyclecounter", I64) - f.load(last_work)) // LINGER_CYCLES > 0):
            _add(f, board, -1)
            f.store(is_counted, 0)
        for place in _places(f, board):
            with f.when(_read(f, place) > _CLOSED):
                _add(f, board, 1 - f.load(is_counted))
                f.store(is_counted, 1)
                _add(f, place + _VISITORS, 1)
                with f.when((job := _read(f, place)) > _CLOSED):
                    f.call(f.load(job + _KERNEL), job)
                    _swap(f, place, _CLOSED)  # no task is left
                _add(f, place + _VISITORS, -1)
                f.store(last_work, f.intrinsic("readcyclecounter", I64))
        f.intrinsic("x86.sse2.pause", VOID)
    return f.compiled()


def _places(f: Function, board: int) -> Iterator[Value]:
    return f.range(board + _LINE, board + _LINE * (_PLACES + 1), _LINE)


def _read(f: Function, address: Any) -> Value:
    return Value(f, f.builder.load_atomic(f.pointer(address, I64), "seq_cst", 8))


def _add(f: Function, address: Any, amount: Any) -> Value:
    return Value(f, f.builder.atomic_rmw("add", f.pointer(address, I64), f.constant(amount).ir, "seq_cst"))


def _swap(f: Function, address: Any, value: int) -> None:
    f.builder.atomic_rmw("xchg", f.pointer(address, I64), I64(value), "seq_cst")
