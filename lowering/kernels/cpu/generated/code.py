"""Writes LLVM's functions with Python's operators and loops, and compiles them. Addresses are plain integers."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import binding, ir

from .....graph.processor import host_processor

F32, I1, I8, I16, I32, I64 = ir.FloatType(), *map(ir.IntType, (1, 8, 16, 32, 64))
VOID = ir.VoidType()
_FEATURES = ("avx2", "fma", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl")


def vector(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(of_integers: str, of_floats: str = "", is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = self.f.alike(other, self) if is_reflected else self.f.alike(self, other)
        return Value(self.f, getattr(self.f.builder, of_floats if self.is_float else of_integers)(left.ir, right.ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        compare = self.f.builder.fcmp_ordered if self.is_float else self.f.builder.icmp_signed
        return Value(self.f, compare(symbol, *(each.ir for each in self.f.alike(self, other))))

    return apply


class Value:
    """A scalar or a vector. Integers are signed, but for `>>`, `//` and `%`. A comparison with a NaN is false."""

    def __init__(self, f: Function, value: Any) -> None:
        self.f, self.ir, self.type = f, value, value.type
        self.lanes, self.element = getattr(self.type, "count", 1), getattr(self.type, "element", self.type)
        self.is_float = self.element == F32

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", is_reflected=True)
    __floordiv__, __mod__, __lshift__, __rshift__ = map(_operator, ("udiv", "urem", "shl", "lshr"))
    __and__, __or__, __xor__ = map(_operator, ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known while its kernel is written")

    def cast(self, instruction: str, element: Any) -> Value:
        """Each element converted by one of LLVM's casts, such as "zext" or "sitofp"."""
        return Value(self.f, getattr(self.f.builder, instruction)(self.ir, vector(element, self.lanes)))

    def view(self, element: Any) -> Value:
        """The same bits, as elements of another type."""
        lanes = self.lanes * bytes_of(self.element) // bytes_of(element)
        return Value(self.f, self.f.builder.bitcast(self.ir, vector(element, lanes)))

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        first = self.f.builder.insert_element(ir.Constant(vector(self.type, lanes), None), self.ir, I32(0))
        return Value(self.f, first).shuffled([0] * lanes)

    def shuffled(self, order: Sequence[int], second: Value | None = None) -> Value:
        mask = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return Value(self.f, self.f.builder.shuffle_vector(self.ir, (self if second is None else second).ir, mask))

    def across(self, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        """Its lanes, combined into a scalar."""
        if not isinstance(self.type, ir.VectorType):
            return self
        if self.lanes == 1:
            return Value(self.f, self.f.builder.extract_element(self.ir, I32(0)))
        low, high = range(self.lanes // 2), range(self.lanes // 2, self.lanes)
        return combine(self.shuffled(low), self.shuffled(high)).across(combine)

    def choose(self, if_true: Any, if_false: Any) -> Value:
        choices = (each.spread(max(each.lanes, self.lanes)).ir for each in self.f.alike(if_true, if_false))
        return Value(self.f, self.f.builder.select(self.ir, *choices))

    def at_least(self, bound: Any) -> Value:
        """A NaN stays, as in `at_most`."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Any) -> Value:
        return (self > bound).choose(bound, self)

    def times_plus(self, factor: Any, term: Any) -> Value:
        """Of floats, with one rounding."""
        return self.f.elementwise("fma", self, factor, term)


def bytes_of(element: Any) -> int:
    return 4 if element == F32 else element.width // 8


class Function:
    """A function under construction, in a module of its own. It takes integers, and returns one."""

    def __init__(self, name: str, arity: int) -> None:
        self.module = ir.Module()
        self._function = ir.Function(self.module, ir.FunctionType(I64, [I64] * arity), name)
        self._entry, first = self._function.append_basic_block(), self._function.append_basic_block()
        self.builder = ir.IRBuilder(first)
        ir.IRBuilder(self._entry).branch(first)
        self.arguments = [Value(self, argument) for argument in self._function.args]

    def constant(self, value: Any, type: Any = I64) -> Value:
        if isinstance(value, Value):
            return value
        element, lanes = getattr(type, "element", type), getattr(type, "count", 1)
        scalar = ir.Constant(element, float(value) if element == F32 else int(value))
        return Value(self, ir.Constant(type, [scalar] * lanes) if lanes > 1 else scalar)

    def positions(self, lanes: int) -> Value:
        return Value(self, ir.Constant(vector(I32, lanes), list(range(lanes))))

    def alike(self, *operands: Any) -> list[Value]:
        """Numbers and scalars, in the type of the widest value among them."""
        widest = max((x for x in operands if isinstance(x, Value)), key=lambda x: x.lanes, default=self.constant(0))
        return [self.constant(operand, widest.type).spread(widest.lanes) for operand in operands]

    def pointer(self, address: Any, type: Any = I8) -> Any:
        return self.builder.inttoptr(self.constant(address).ir, type.as_pointer())

    def load(self, address: Any, element: Any = I64, lanes: int = 1) -> Value:
        return Value(self, self.builder.load(self.pointer(address, vector(element, lanes)), align=1))

    def store(self, address: Any, value: Any) -> None:
        value = self.constant(value)
        self.builder.store(value.ir, self.pointer(address, value.type), align=1)

    def reserve(self, size: int) -> Value:
        """The address of bytes on the stack, at the start of a cache line."""
        with self.builder.goto_block(self._entry):
            memory = self.builder.alloca(ir.ArrayType(I8, size))
            memory.align = 64
            return Value(self, self.builder.ptrtoint(memory, I64))

    def cell(self, value: Any) -> Value:
        """The address of a variable."""
        self.store(address := self.reserve(64), value)
        return address

    def range(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        """Yields once: the body of the Python loop is written as the body of a generated one."""
        with self.carrying(start, stop, step, []) as (index, _):
            yield index

    def vectors(self, start: Any, stop: Value, lanes: int) -> Iterator[tuple[Value, int]]:
        """Two loops: one over vectors, the last of which overlaps the one before, and one for a range too short.

        Yields the index and the lanes.
        """
        for is_long in self.either(stop - start >= lanes):
            for index in self.range(start, stop, lanes if is_long else 1):
                yield (index.at_most(stop - lanes), lanes) if is_long else (index, 1)

    @contextlib.contextmanager
    def carrying(self, start: Any, stop: Any, step: Any, state: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
        """A loop that keeps the list `state` in registers. Its body replaces the items, and it leaves the last ones."""
        b, first = self.builder, [self.constant(start), *state]
        before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.cbranch((first[0] < stop).ir, body, after)
        b.position_at_end(body)
        index, *state[:] = turns = [Value(self, b.phi(value.type)) for value in first]
        yield index, state
        following, end = [index + step, *state], b.block
        b.cbranch((following[0] < stop).ir, body, after)
        b.position_at_end(after)
        _, *state[:] = results = [Value(self, b.phi(value.type)) for value in first]
        for phi, initial, later in zip(turns + results, first * 2, following * 2):
            phi.ir.add_incoming(initial.ir, before)
            phi.ir.add_incoming(later.ir, end)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        b = self.builder
        b.branch(head := b.append_basic_block())
        b.position_at_end(head)
        with self.when(condition()):
            yield
            b.branch(head)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.ir)

    def either(self, condition: Value) -> Iterator[bool]:
        """Yields True for the code that runs if `condition` holds, and then False for the other."""
        with self.builder.if_else(condition.ir) as branches:
            for holds, branch in zip((True, False), branches):
                with branch:
                    yield holds

    def leave(self, result: Any = 0) -> None:
        if not self.builder.block.is_terminated:
            self.builder.ret(self.constant(result).ir)

    def call(self, address: Any, *arguments: Any) -> Value:
        callee = self.pointer(address, ir.FunctionType(I64, [I64] * len(arguments)))
        return Value(self, self.builder.call(callee, [self.constant(argument).ir for argument in arguments]))

    def intrinsic(self, name: str, result: Any, *operands: Any) -> Value:
        operands = tuple(each.ir if isinstance(each, Value) else each for each in operands)
        signature = ir.FunctionType(result, [each.type for each in operands])
        return Value(self, self.builder.call(self.module.declare_intrinsic(f"llvm.{name}", (), signature), operands))

    def elementwise(self, name: str, *operands: Any) -> Value:
        """One of LLVM's functions of floats, such as "sqrt"."""
        first, *others = self.alike(*operands)
        suffix = f"v{first.lanes}f32" if first.lanes > 1 else "f32"
        return self.intrinsic(f"{name}.{suffix}", first.type, first, *others)

    def instruction(self, text: str, constraints: str, result: Any, *operands: Value) -> Value:
        """Assembly, for instructions whose intrinsics change between versions of LLVM."""
        signature, values = ir.FunctionType(result, [x.type for x in operands]), [x.ir for x in operands]
        return Value(self, self.builder.asm(signature, text, constraints, values, side_effect=result == VOID))

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address will do."""
        self.intrinsic("prefetch.p0", VOID, self.pointer(address), I32(0), I32(2), I32(1))

    def compiled(self) -> int:
        """The address of its machine code, which is never freed: XLA's threads may outlive the interpreter."""
        self.leave()
        module = binding.parse_assembly(str(self.module))
        module.verify()
        engine = binding.create_mcjit_compiler(module, target_machine())
        engine.finalize_object()
        address = engine.get_function_address(self._function.name)
        engine.detach()
        return address


def target_machine() -> Any:
    _start_llvm()
    features = ",".join(f"+{name}" for name in _FEATURES if name in host_processor().flags)
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine("x86-64-v3", f"{features},+fast-variable-crosslane-shuffle", jit=True)


@functools.cache
def _start_llvm() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
