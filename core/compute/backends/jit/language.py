"""A small language for vector kernels, embedded in Python as Triton's is.

A kernel is a function that runs once, at compile time, and writes LLVM IR through a `Builder`. Its arguments are
`Value`s and `Pointer`s, whose operators emit instructions. `for ... in k.range()` and `with k.when()` emit a loop and a
branch, while Python's own loops and `if`s unroll and specialise. No floating-point operation is reordered, so a row's
result depends neither on the other rows nor on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

from mmtool.core.compute.backends.jit.targets import Target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

Operand: TypeAlias = "Value | int | float"


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _shaped(element: Any, lanes: int) -> Any:
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    """A scalar or a vector. Scalars and Python numbers are broadcast to fit the other operand."""

    def __init__(self, k: Builder, value: Any) -> None:
        self.k, self.ir = k, value
        self.lanes: int = value.type.count if isinstance(value.type, ir.VectorType) else 1
        self.element = _element(value.type)

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("", "fdiv", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary("udiv", "", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", "", other)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("lshr", "", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", "", other)

    def __lt__(self, other: Operand) -> Value:
        compare = self.k.ir.fcmp_ordered if self.element == F32 else self.k.ir.icmp_signed
        return Value(self.k, compare("<", *self.k.aligned(self, other)))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is compiled; branch with k.when() or k.select()")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a kernel's values cannot be compared with ==; use < with k.when() or k.select()")

    def __abs__(self) -> Value:
        return (self.bits_as(I32) & 0x7FFFFFFF).bits_as(F32)

    __radd__, __rmul__ = __add__, __mul__

    def max(self, other: Operand) -> Value:
        """The maximum, with x86's semantics: where either operand is NaN, the result is `other`."""
        left, right = (Value(self.k, operand) for operand in self.k.aligned(self, other))
        return self.k.select(right < left, left, right)

    def min(self, other: Operand) -> Value:
        left, right = (Value(self.k, operand) for operand in self.k.aligned(self, other))
        return self.k.select(left < right, left, right)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.k.intrinsic("llvm.fma", self, factor, addend)

    def sqrt(self) -> Value:
        return self.k.intrinsic("llvm.sqrt", self)

    def to(self, element: Any) -> Value:
        """Convert between float types, from signed integers to floats, or between integer widths (unsigned)."""
        builder, wanted = self.k.ir, _shaped(element, self.lanes)
        if element == self.element:
            return self
        if element in (F16, F32):
            convert = builder.fptrunc if element == F16 else builder.fpext if self.element == F16 else builder.sitofp
        else:
            convert = builder.trunc if element.width < self.element.width else builder.zext
        return Value(self.k, convert(self.ir, wanted))

    def rounded(self) -> Value:
        """Round to int32, for magnitudes under 2^22. Adding 1.5 x 2^23 leaves the integer in a float's low bits."""
        return (self + 1.5 * 2**23).bits_as(I32) - 0x4B400000

    def bits_as(self, element: Any) -> Value:
        def bits(kind: Any) -> int:
            return 32 if kind == F32 else 16 if kind == F16 else int(kind.width)

        lanes = self.lanes * bits(self.element) // bits(element)
        return Value(self.k, self.k.ir.bitcast(self.ir, _shaped(element, lanes)))

    def lane(self, index: int) -> Value:
        return Value(self.k, self.k.ir.extract_element(self.ir, I32(index)))

    def swapped(self, distance: int) -> Value:
        """Lane i gets lane i XOR `distance`."""
        order = ir.VectorType(I32, self.lanes)([lane ^ distance for lane in range(self.lanes)])
        return Value(self.k, self.k.ir.shuffle_vector(self.ir, self.ir, order))

    def sum(self) -> Value:
        total = self
        for step in reversed(range(self.lanes.bit_length() - 1)):
            total += total.swapped(1 << step)
        return total.lane(0)

    def largest(self) -> Value:
        best = self
        for step in reversed(range(self.lanes.bit_length() - 1)):
            best = best.max(best.swapped(1 << step))
        return best.lane(0)

    def exp2(self) -> Value:
        """2^x within 4e-6, by a polynomial on the fraction and an addition to the exponent's bits."""
        bounded = self.max(-125.0).min(125.0)
        shifted = bounded + 1.5 * 2**23
        fraction = bounded - (shifted - 1.5 * 2**23)
        power = fraction.fma(0.00957010, 0.05591786)
        for coefficient in (0.24024744, 0.69312181, 0.99999926):
            power = power.fma(fraction, coefficient)
        return (power.bits_as(I32) + (shifted.bits_as(I32) << 23)).bits_as(F32)

    def _binary(self, on_integers: str, on_floats: str, other: Operand) -> Value:
        emit = getattr(self.k.ir, on_floats if self.element == F32 else on_integers)
        return Value(self.k, emit(*self.k.aligned(self, other)))


class Pointer:
    """`pointer[i]` is one element. `load` and `store` move a register's worth."""

    def __init__(self, k: Builder, address: Any, element: Any) -> None:
        self.k, self.ir, self.element = k, address, element

    def __add__(self, offset: Operand) -> Pointer:
        index = offset.ir if isinstance(offset, Value) else I64(offset)
        return Pointer(self.k, self.k.ir.gep(self.ir, [index], source_etype=self.element), self.element)

    def __getitem__(self, index: Operand) -> Value:
        return Value(self.k, self.k.ir.load((self + index).ir, typ=self.element, align=1))

    def __setitem__(self, index: Operand, value: Value) -> None:
        self.k.ir.store(value.ir, (self + index).ir, align=1)

    store = __setitem__

    def load(self, index: Operand, end: Operand | None = None) -> Value:
        """Load one register. Elements from `end` on are not read, and load as 0."""
        k, kind = self.k, _shaped(self.element, self.k.lanes)
        if end is None:
            return Value(k, k.ir.load((self + index).ir, typ=kind, align=1))
        name = f"llvm.masked.load.v{k.lanes}{self.element.intrinsic_name}.p0"
        masked = partial(k.call, name, kind, (self + index).ir, I32(1))
        if not k.target.is_arm:
            return masked(k.before(index, end).ir, kind(None))
        loaded = Variable(k.vector(0, self.element))  # NEON has no masked load, so LLVM branches for each lane
        with k.ir.if_else((k.integer(end) < k.integer(index) + k.lanes).ir, likely=False) as (at_the_end, before_it):
            with at_the_end:
                loaded.value = masked(k.before(index, end).ir, kind(None))
            with before_it:
                loaded.value = self.load(index)
        return loaded.value

    def copy_from(self, source: Pointer, count: Value) -> None:
        whole = count - count % self.k.lanes
        for place in self.k.range(0, whole, self.k.lanes):
            self.store(place, source.load(place))
        for place in self.k.range(whole, count):
            self[place] = source[place]

    def of(self, element: Any) -> Pointer:
        return Pointer(self.k, self.ir, element)

    def prefetch(self, index: Operand) -> None:
        """Prefetch into the L2 cache. Safe past the end of an array."""
        self.k.call("llvm.prefetch.p0", ir.VoidType(), (self + index).ir, I32(0), I32(2), I32(1))


class Variable:
    """A mutable, loop-carried value. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._k = first.k
        with self._k.ir.goto_entry_block():
            self._slot = self._k.ir.alloca(first.ir.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._k, self._k.ir.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._k.ir.store(new.ir, self._slot)


class Builder:
    """Emits one function. All threads run it on one block of 64-bit arguments, whose first two are for `shared`."""

    def __init__(self, name: str, target: Target) -> None:
        self.target, self.lanes = target, target.lanes
        self.module = ir.Module(name)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), name)
        self.ir = ir.IRBuilder(function.append_basic_block())
        self.ir.branch(body := function.append_basic_block())
        self.ir.position_at_end(body)
        self.arguments = Pointer(self, function.args[0], I64)

    def shared(self, count: Operand) -> Iterator[Value]:
        """A parallel loop over `count` independent tasks. Threads claim chunks; `share` is the chunk's index."""
        shares = self.arguments[1]
        for _ in self.range(shares):  # a team may have fewer threads than were asked for
            share = Value(self, self.ir.atomic_rmw("add", self.arguments.ir, I64(1), "monotonic"))
            self.share = share
            with self.when(share < shares):
                yield from self.range(share * count // shares, (share + 1) * count // shares)

    def range(self, *bounds: Operand) -> Iterator[Value]:
        """Emit a loop like Python's `range`. The step must be positive."""
        start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        counter = Variable(self.integer(start))
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        index = counter.value
        self.ir.cbranch((index < stop).ir, body, after)
        self.ir.position_at_end(body)
        yield index
        counter.value = index + step
        self.ir.branch(test)
        self.ir.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = self.ir.if_then(condition.ir)
        return context

    def scratch(self, element: Any, count: Operand) -> Pointer:
        """Allocate on the thread's stack. Call it outside any loop."""
        space = self.ir.alloca(element, self.integer(count).ir)
        space.align = 64
        return Pointer(self, self.ir.inttoptr(self.ir.ptrtoint(space, I64), ir.PointerType()), element)

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else Value(self, I64(number))

    def vector(self, numbers: float | Sequence[float], element: Any = F32) -> Value:
        listed = list(numbers) if isinstance(numbers, Sequence) else [numbers] * self.lanes
        return Value(self, ir.VectorType(element, len(listed))(listed))

    def before(self, index: Operand, end: Operand) -> Value:
        """Which lanes of a register that starts at `index` lie before `end`."""
        return self.vector(range(self.lanes), I32) < (self.integer(end) - index).to(I32)

    def select(self, condition: Value, chosen: Value, otherwise: Operand) -> Value:
        return Value(self, self.ir.select(condition.ir, *self.aligned(chosen, otherwise)))

    def aligned(self, first: Value, *others: Operand) -> list[Any]:
        """The operands, converted to a common type and width."""
        values = [term if isinstance(term, Value) else Value(self, first.element(term)) for term in (first, *others)]
        lanes = max(value.lanes for value in values)
        return [value.ir if value.lanes == lanes else self._broadcast(value, lanes) for value in values]

    def intrinsic(self, name: str, first: Value, *others: Operand) -> Value:
        """Call an LLVM intrinsic whose operands and result have the same float type."""
        operands = self.aligned(first, *others)
        lanes = Value(self, operands[0]).lanes
        return self.call(f"{name}.{'' if lanes == 1 else f'v{lanes}'}f32", operands[0].type, *operands)

    def call(self, name: str, result: Any, *operands: Any) -> Value:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.ir.call(function, operands))

    def _broadcast(self, scalar: Value, lanes: int) -> Any:
        empty = ir.VectorType(scalar.element, lanes)(None)
        return self.ir.shuffle_vector(
            self.ir.insert_element(empty, scalar.ir, I32(0)), empty, ir.VectorType(I32, lanes)(None)
        )
