"""Explicit vector code for Numba kernels, written with Python's operators.

A function decorated with `simd_intrinsic` runs once, when its caller is compiled, and each operation in it
emits LLVM instructions. Python loops are therefore unrolled, and `Code.loop` emits a run-time loop. Vectors
may have any lane count: LLVM maps them to AVX-512, AVX2, SSE or NEON registers. Integers are unsigned and
wrap. Float operations are never reordered or fused implicitly, so results do not depend on the vector width.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from histomode._compiler import numba_internals
from histomode._core.arrays import Array

type Operand = Value | float

VECTOR_BYTES = 64
_FLOAT_TYPES = {32: ir.FloatType(), 64: ir.DoubleType()}
# LLVM has no portable intrinsic for x86's sum of eight bytes. Other targets add adjacent lanes instead.
_X86_BYTE_SUMS = {64: ("+avx512bw", "avx512.psad.bw.512"), 32: ("+avx2", "avx2.psad.bw")}


def has_avx512() -> bool:
    """Return whether the target has 64-byte registers and mask registers."""
    return "+avx512bw" in numba_internals.get_cpu_features()


def aligned_copy(array: Array) -> Array:
    """Return a flat copy of `array` that starts on a cache line."""
    buffer = np.empty(array.nbytes + VECTOR_BYTES, np.uint8)
    aligned = buffer[-buffer.ctypes.data % VECTOR_BYTES :][: array.nbytes].view(array.dtype)
    aligned[:] = array.ravel()
    return aligned


def _make_operator(integer_opcode: str, float_opcode: str = "") -> Callable[[Value, Operand], Value]:
    def emit(left: Value, right: Operand) -> Value:
        instruction = getattr(left.code.builder, float_opcode if left.is_float else integer_opcode)
        return Value(left.code, instruction(left.llvm, left.like(right).llvm))

    return emit


class Value:
    """An integer, a float or a boolean, or a vector of them. The right operand takes the left one's type."""

    def __init__(self, code: Code, llvm: Any) -> None:
        self.code, self.llvm = code, llvm
        element = getattr(llvm.type, "element", llvm.type)
        self.lanes: int = getattr(llvm.type, "count", 0)
        self.is_float = not isinstance(element, ir.IntType)
        self.bits: int = (32 if element == _FLOAT_TYPES[32] else 64) if self.is_float else element.width

    __add__ = _make_operator("add", "fadd")
    __sub__ = _make_operator("sub", "fsub")
    __mul__ = _make_operator("mul", "fmul")
    __truediv__ = _make_operator("", "fdiv")
    __floordiv__ = _make_operator("udiv")
    __and__ = _make_operator("and_")
    __or__ = _make_operator("or_")
    __xor__ = _make_operator("xor")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("lshr")
    shift_signed = _make_operator("ashr")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __abs__(self) -> Value:
        """Return the magnitude of signed integers."""
        return self.greater_signed(-1).select(self, self.like(0) - self)

    def greater_signed(self, other: Operand) -> Value:
        return Value(self.code, self.code.builder.icmp_signed(">", self.llvm, self.like(other).llvm))

    def equal(self, other: Operand) -> Value:
        return self._compare("==", other)

    def not_equal(self, other: Operand) -> Value:
        return self._compare("!=", other)

    def _compare(self, relation: str, other: Operand) -> Value:
        """Every comparison with NaN is false, including ``!=``."""
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_unsigned
        return Value(self.code, compare(relation, self.llvm, self.like(other).llvm))

    def _cast(self, opcode: str, element: Any) -> Value:
        target = ir.VectorType(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, opcode)(self.llvm, target))

    def like(self, other: Operand) -> Value:
        """Convert `other` to this element type, and broadcast it to this lane count."""
        if not isinstance(other, Value):
            other = self.code.constant(float(other) if self.is_float else other)
        other = other.to_float(self.bits) if self.is_float else other.resize(self.bits)
        return other if other.lanes == self.lanes else other.broadcast(self.lanes)

    def broadcast(self, lanes: int) -> Value:
        """Repeat a scalar in `lanes` lanes."""
        vector = ir.VectorType(self.llvm.type, lanes)(None)
        vector = self.code.builder.insert_element(vector, self.llvm, ir.IntType(32)(0))
        return Value(self.code, vector).shuffle([0] * lanes)

    def resize(self, bits: int) -> Value:
        """Convert to integers of `bits` bits, by zero extension or truncation. Floats round toward zero."""
        if self.is_float:
            return self._cast("fptosi", ir.IntType(max(bits, 32))).resize(bits)
        return self._cast("zext" if bits > self.bits else "trunc", ir.IntType(bits))

    def to_float(self, bits: int = 32, *, signed: bool = False) -> Value:
        """Convert to floats of 32 or 64 bits. `signed` reads integers as two's complement."""
        opcode = "sitofp" if signed else "uitofp"
        if self.is_float:
            opcode = "fpext" if bits > self.bits else "fptrunc"
        return self._cast(opcode, _FLOAT_TYPES[bits])

    def select(self, if_true: Value, if_false: Operand) -> Value:
        """Select lane by lane, with this boolean as the condition."""
        selected = self.code.builder.select(self.llvm, if_true.llvm, if_true.like(if_false).llvm)
        return Value(self.code, selected)

    def minimum(self, other: Operand) -> Value:
        return (self < other).select(self, other)

    def maximum(self, other: Operand) -> Value:
        return (self > other).select(self, other)

    def subtract_saturating(self, other: Operand) -> Value:
        """Return ``max(self - other, 0)`` for integer vectors."""
        name = f"llvm.usub.sat.v{self.lanes}i{self.bits}"
        return self.code.call(name, self.llvm.type, self, self.like(other))

    def clip_signed(self, low: Operand, high: Operand) -> Value:
        """Limit each lane of a vector, read as a signed integer, to the range from `low` to `high`."""
        suffix = f"v{self.lanes}i{self.bits}"
        raised = self.code.call(f"llvm.smax.{suffix}", self.llvm.type, self, self.like(low))
        return self.code.call(f"llvm.smin.{suffix}", self.llvm.type, raised, self.like(high))

    def dot_pairs(self, pair: Value) -> Value:
        """Return the 32-bit dot product of each two signed 16-bit lanes with the two in the 32-bit `pair`.

        LLVM selects one instruction for this pattern on x86 (``pmaddwd``).
        """
        pairs = pair.broadcast(self.lanes // 2).reinterpret(16)
        products = self._cast("sext", ir.IntType(32)) * pairs._cast("sext", ir.IntType(32))
        return products.shuffle(range(0, self.lanes, 2)) + products.shuffle(range(1, self.lanes, 2))

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        """Return ``self * factor + addend`` for floats, fused if the processor has FMA instructions."""
        return self._call_float_intrinsic("fmuladd", self.like(factor), self.like(addend))

    def floor(self) -> Value:
        return self._call_float_intrinsic("floor")

    def _call_float_intrinsic(self, name: str, *operands: Value) -> Value:
        suffix = f"v{self.lanes}f{self.bits}" if self.lanes else f"f{self.bits}"
        return self.code.call(f"llvm.{name}.{suffix}", self.llvm.type, self, *operands)

    def view_as_integer(self) -> Value:
        """Reinterpret floats as integers of the same width."""
        return self._cast("bitcast", ir.IntType(self.bits))

    def shuffle(self, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Select lanes by index from the concatenation of this vector and `second`."""
        indices = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return Value(self.code, self.code.builder.shuffle_vector(self.llvm, (second or self).llvm, indices))

    def as_bits(self) -> Value:
        """Pack a boolean vector into a 64-bit mask, with lane 0 as the least significant bit."""
        return Value(self.code, self.code.builder.bitcast(self.llvm, ir.IntType(self.lanes))).resize(64)

    def count(self, bits: int = 8) -> Value:
        """Count the true lanes. `bits` is the width of the lanes that were compared; it affects only speed."""
        if bits == 8 or has_avx512() or "+avx2" not in numba_internals.get_cpu_features():
            return Value(self.code, self.code.builder.ctpop(self.as_bits().llvm))
        # AVX2 extracts one bit per byte; one per lane would take two shuffles more.
        signs = self._cast("sext", ir.IntType(bits)).reinterpret(8).greater_signed(-1)
        return (~signs).count() // (bits // 8)

    def reinterpret(self, bits: int) -> Value:
        """View a vector's bytes as integer lanes of `bits` bits."""
        target = ir.VectorType(ir.IntType(bits), self.lanes * self.bits // bits)
        return Value(self.code, self.code.builder.bitcast(self.llvm, target))

    def sum_adjacent(self) -> Value:
        """Sum adjacent integer lanes into wider ones: eight bytes on x86, otherwise two lanes."""
        feature, name = _X86_BYTE_SUMS.get(self.lanes, (None, None))
        if self.bits == 8 and feature in numba_internals.get_cpu_features():
            return self.code.call(f"llvm.x86.{name}", self.reinterpret(64).llvm.type, self, self.like(0))
        pairs = self.reinterpret(2 * self.bits)
        return (pairs & (1 << self.bits) - 1) + (pairs >> self.bits)

    def sum_lanes(self) -> Value:
        """Return the sum of a vector of 64-bit integers."""
        return self.code.call(f"llvm.vector.reduce.add.v{self.lanes}i64", ir.IntType(64), self)


def sum_words(*vectors: Value) -> Value:
    """Sum the integer lanes within each 64-bit word, and across a few `vectors`, without overflow."""
    total = functools.reduce(Value.__add__, (v.sum_adjacent() if v.bits < 64 else v for v in vectors))
    return total if total.bits == 64 else sum_words(total)


def divide_rounding(dividends: Sequence[Value], divisor: Value) -> list[Value]:
    """Divide integers exactly, rounding halves up. The top bit of each quotient must be 0."""
    if divisor.bits == 64:
        return [(dividend + (divisor >> 1)) // divisor for dividend in dividends]
    # Processors have no integer vector division. Adding 1/4 to the dividend moves the quotient further from
    # an integer than the rounding error of floats twice as wide as the lanes.
    float_divisor = divisor.to_float(32 if divisor.bits <= 16 else 64)
    inverse = float_divisor.like(1) / float_divisor
    bias = inverse * 0.25 + 0.5
    return [divisor.like(inverse * dividend + bias) for dividend in dividends]


class Variable:
    """A mutable `Value`, for state that a run-time loop or branch updates."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        self._slot = numba_internals.allocate_stack_slot(self._code.builder, initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._code.builder.store(new.llvm, self._slot)

    def add_where(self, condition: Value, amount: Operand) -> None:
        self.value = condition.select(self.value + amount, self.value)


class Memory:
    """A contiguous integer or float array, with flat indices and no bounds checks."""

    def __init__(self, code: Code, pointer: Any, element: Any, size: Value) -> None:
        self._code, self._pointer, self._element, self.size = code, pointer, element, size
        self._zero = Value(code, element(0))
        self.bits = self._zero.bits
        self.lanes = VECTOR_BYTES * 8 // self.bits

    def _get_address(self, index: Value, llvm_type: Any) -> Any:
        builder = self._code.builder
        return builder.bitcast(builder.gep(self._pointer, [index.llvm]), llvm_type.as_pointer())

    def __getitem__(self, index: Value) -> Value:
        return Value(self._code, self._code.builder.load(self._get_address(index, self._element)))

    def __setitem__(self, index: Value, value: Value) -> None:
        """Store a scalar, or a vector starting at `index`, converted to the element type."""
        stored = (value.to_float(self.bits) if self._zero.is_float else value.resize(self.bits)).llvm
        self._code.builder.store(stored, self._get_address(index, stored.type), align=1)

    def vector(self, index: Value, lanes: int | None = None) -> Value:
        """Load `lanes` elements starting at `index`; by default, 64 bytes."""
        vector_type = ir.VectorType(self._element, lanes or self.lanes)
        return Value(self._code, self._code.builder.load(self._get_address(index, vector_type), align=1))


class Code:
    """The function being emitted: constants, calls and control flow."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self.builder = context, builder
        self.false = Value(self, ir.IntType(1)(0))

    def constant(self, number: float) -> Value:
        """Return a 64-bit scalar: a float if `number` is a Python float, otherwise an integer."""
        return Value(self, (_FLOAT_TYPES[64] if isinstance(number, float) else ir.IntType(64))(number))

    def vector(self, numbers: Sequence[int], bits: int) -> Value:
        """Return a constant integer vector."""
        return Value(self, ir.VectorType(ir.IntType(bits), len(numbers))(list(numbers)))

    def make_opaque_one(self, positive: Value) -> Operand:
        """Return 1. With AVX-512, ``add_where(condition, 1)`` is one instruction only if 1 is no constant."""
        return positive.minimum(1) if has_avx512() else 1

    def call(self, name: str, return_type: Any, *arguments: Value) -> Value:
        """Call the LLVM intrinsic `name`."""
        operands = [argument.llvm for argument in arguments]
        signature = ir.FunctionType(return_type, [operand.type for operand in operands])
        function = numba_internals.declare_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, operands))

    @contextlib.contextmanager
    def loop(
        self, start: Value, stop: Value, stride: Operand = 1, condition: Variable | None = None
    ) -> Iterator[Value]:
        """Emit a do-while loop: the block runs once, then again while index < `stop` and `condition`."""
        index = Variable(start)
        body, exit_block = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield index.value
        index.value += stride
        continues = index.value < stop if condition is None else (index.value < stop) & condition.value
        branch = self.builder.cbranch(continues.llvm, body, exit_block)
        branch.set_metadata("llvm.loop", self._make_no_unroll_metadata())
        self.builder.position_at_end(exit_block)

    def repeat(self, body: Callable[[Value], None], count: Value, unroll: int) -> None:
        """Emit `body` for each index below `count`, unrolled `unroll` times, with a remainder loop."""
        unrolled_count = count // unroll * unroll
        with self.when(unrolled_count > 0), self.loop(self.constant(0), unrolled_count, unroll) as index:
            for offset in range(unroll):
                body(index + offset)
        with self.when(unrolled_count < count), self.loop(unrolled_count, count) as index:
            body(index)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[object]:
        """Emit a block that runs only if `condition` is true."""
        return self.builder.if_then(condition.llvm)

    def _make_no_unroll_metadata(self) -> Any:
        """LLVM's automatic unrolling makes these short loops slower to compile and to run."""
        module = self.builder.module
        setting = module.add_metadata(["llvm.loop.unroll.disable"])
        node = module.add_metadata([f"loop {len(module.metadata)}"])
        node.operands = (node, setting)  # The first operand of loop metadata must be the node itself.
        return node

    def wrap_argument(self, numba_type: Any, llvm: Any) -> Any:
        """Convert a kernel's argument to a `Memory`, a float or int64 `Value`, or a tuple of them."""
        if isinstance(numba_type, types.Array):
            pointer, size = numba_internals.unpack_array(self._context, self.builder, numba_type, llvm)
            return Memory(self, pointer, self._context.get_data_type(numba_type.dtype), Value(self, size))
        if isinstance(numba_type, types.BaseTuple):
            fields = numba_internals.unpack_tuple(self.builder, llvm)
            items = tuple(map(self.wrap_argument, numba_type, fields, strict=True))
            is_named = isinstance(numba_type, types.BaseNamedTuple)
            return numba_type.instance_class(*items) if is_named else items
        if isinstance(numba_type, types.Float):
            return Value(self, llvm)
        return Value(self, self._context.cast(self.builder, llvm, numba_type, types.int64))


def simd_intrinsic(function: Callable[..., Value | None]) -> Callable[..., int]:
    """Make ``function(code, *arguments)`` callable from kernels as ``function(*arguments)``.

    It may return a 64-bit integer `Value`; any other output is stored in a `Memory`.
    """

    @functools.wraps(function)
    def resolve_signature(typing_context: Any, *argument_types: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            code = Code(context, builder)
            result = function(code, *map(code.wrap_argument, signature.args, arguments, strict=True))
            return (result or code.constant(0)).llvm

        return types.int64(*argument_types), emit

    return intrinsic(resolve_signature)


@simd_intrinsic
def select(code: Code, condition: Value, if_true: Value, if_false: Value) -> Value:
    """Select an integer without a branch, for a `condition` that the branch predictor would miss."""
    selected = condition.not_equal(0).select(if_true, if_false)
    selected.llvm.set_metadata("unpredictable", code.builder.module.add_metadata([]))
    return selected


@simd_intrinsic
def pack_flag_bits(code: Code, flags: Memory, start: Value, stop: Value, expected: Value) -> Value:
    """Return a mask of the first 64 bytes of ``flags[start:stop]``, set where ``bool(byte) == expected``."""
    bits = Variable(code.constant(0))
    has_full_vector = start + (VECTOR_BYTES - 1) < flags.size
    with code.when(has_full_vector):
        bits.value = flags.vector(start).not_equal(0).as_bits()
    with code.when(~has_full_vector & (start < stop)), code.loop(start, stop) as index:
        bits.value |= flags[index].not_equal(0).resize(64) << index - start
    range_mask = (stop - start < VECTOR_BYTES).select((code.constant(1) << stop - start) - 1, -1)
    return expected.not_equal(0).select(bits.value, ~bits.value) & range_mask


@simd_intrinsic
def count_set_bits(code: Code, bits: Value) -> Value:
    """Return the population count of `bits`."""
    return Value(code, code.builder.ctpop(bits.llvm))


@simd_intrinsic
def find_lowest_set_bit(code: Code, bits: Value) -> Value:
    """Return the index of the lowest set bit. `bits` must not be 0."""
    return Value(code, code.builder.cttz(bits.llvm, ir.IntType(1)(1)))
