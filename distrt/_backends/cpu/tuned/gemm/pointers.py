"""Raw pointers, and a decorator for Numba functions that emit LLVM instructions directly.

Numba would take minutes over the unrolled code of a tile or a transform. A pointer does not keep
its array alive, so it may only point into an array that the loop was given as an argument.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from distrt._backends.cpu.tuned import compiler
from distrt._backends.cpu.tuned.simd import FLOAT, INT32, INT64, LANES, Vector, vector_of

_VECTOR = vector_of(FLOAT)
ZEROS = _VECTOR([0.0] * LANES)

#: A number of elements, known when the code is written or when it runs.
Count: TypeAlias = int | ir.Value


def _integer(count: Count) -> ir.Value:
    return INT64(count) if isinstance(count, int) else count


class Pointer:
    """A pointer in emitted code. It may point outside its array, as long as it is not read."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    @classmethod
    def to_zeros(cls, builder: ir.IRBuilder, count: int = LANES) -> Pointer:
        """A pointer to `count` new zeros on the stack."""
        memory = cgutils.alloca_once(builder, _VECTOR, count // LANES)
        pointer = cls(builder, builder.bitcast(memory, FLOAT.as_pointer()))
        for part in pointer.every(LANES, count // LANES):
            part.store(Vector(builder, ZEROS))
        return pointer

    def __add__(self, count: Count) -> Pointer:
        return Pointer(self.builder, self.builder.gep(self.value, [_integer(count)]))

    def every(self, stride: Count, count: int) -> list[Pointer]:
        """This address and the ones that follow it, `count` in all."""
        pointers = [self]
        while len(pointers) < count:
            pointers.append(pointers[-1] + stride)
        return pointers

    def unless(self, condition: ir.Value, other: Pointer) -> Pointer:
        return Pointer(self.builder, self.builder.select(condition, other.value, self.value))

    def element(self) -> ir.Value:
        return self.builder.load(self.value)

    def load(self, count: Count = LANES) -> Vector:
        """Load a vector. The lanes after the first `count` are zero."""
        address = self.builder.bitcast(self.value, _VECTOR.as_pointer())
        if isinstance(count, int) and count >= LANES:
            return Vector(self.builder, self.builder.load(address, align=4))
        name = f"llvm.masked.load.v{LANES}f32.p0"
        loaded = self._call(name, _VECTOR, address, INT32(4), self._mask(count), ZEROS)
        return Vector(self.builder, loaded)

    def store(self, x: Vector, count: Count = LANES) -> None:
        address = self.builder.bitcast(self.value, _VECTOR.as_pointer())
        if isinstance(count, int) and count >= LANES:
            self.builder.store(x.value, address, align=4)
            return
        # Without AVX-512, a masked store takes many times as long as a whole one.
        is_whole = self.builder.icmp_signed(">=", _integer(count), INT64(LANES))
        with self.builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                self.store(x)
            with part:
                name = f"llvm.masked.store.v{LANES}f32.p0"
                self._call(name, ir.VoidType(), x.value, address, INT32(4), self._mask(count))

    def prefetch(self) -> None:
        """Ask for the cache line, into the second level. Any address will do."""
        self._call("llvm.prefetch.p0", ir.VoidType(), self.value, INT32(0), INT32(2), INT32(1))

    def _mask(self, count: Count) -> ir.Value:
        counts = Vector.repeating(self.builder, self.builder.trunc(_integer(count), INT32))
        return (counts.positions() < counts).value

    def _call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)


def _define_at(_: Any, memory: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = values[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [context.cast(builder, values[1], index, types.int64)])

    return types.CPointer(memory.dtype)(memory, index), generate


#: `at(memory, index)` is the address `index` elements into a contiguous array, or beyond another.
at: Any = intrinsic(_define_at)


def emitted(function: Callable[..., None]) -> Any:
    """Makes `function(builder, ...)`, which writes instructions, one that Numba code can call.

    Addresses reach it as `Pointer`s, and integers and bools as LLVM values.
    """

    def generate(_: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds = [value.type for value in values]
        name = f"distrt.{function.__name__}"
        routine = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), kinds), name
        )
        if routine.is_declaration:
            # Inlined, it would share the registers with its caller's counters.
            routine.attributes.add("noinline")
            routine.linkage = "internal"
            inner = ir.IRBuilder(routine.append_basic_block())
            arguments = [
                Pointer(inner, value) if isinstance(kind, types.CPointer) else value
                for value, kind in zip(routine.args, signature.args, strict=True)
            ]
            function(inner, *arguments)
            inner.ret_void()
        builder.call(routine, values)

    def define(_: Any, *kinds: Any) -> Any:
        return types.none(*map(types.unliteral, kinds)), generate

    vars(define)["__signature__"] = inspect.signature(function)
    return intrinsic(define)


def loop(function: Callable[..., Any]) -> Any:
    """Like `compiler.loop`, for a function that uses code from other files.

    It is compiled again when any file changes in this package, or in the function's own.
    """
    folders = Path(__file__).parent, Path(inspect.getfile(function)).parent
    function.__qualname__ += f"_{_source_hash(*folders):08x}"
    return compiler.loop(function)


@functools.cache
def _source_hash(*folders: Path) -> int:
    files = [file for folder in folders for file in sorted(folder.glob("*.py"))]
    return zlib.crc32(b"".join(map(Path.read_bytes, files)))


def cases(builder: ir.IRBuilder, value: ir.Value, choices: Sequence[int]) -> Iterator[int]:
    """Emit a switch on `value`. The caller's `for` body emits the case of each choice."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for choice in choices:
        block = builder.append_basic_block()
        switch.add_case(INT64(choice), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(end)
    builder.position_at_end(end)


@contextlib.contextmanager
def counting(builder: ir.IRBuilder, stop: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """Emit a loop over `range(0, stop, step)`."""
    with cgutils.for_range_slice(builder, INT64(0), stop, INT64(step)) as (index, _):
        yield index


def transposed(rows: list[Vector]) -> list[Vector]:
    """Transpose a square of vectors. LLVM drops the work for columns that are not used."""
    half, builder = LANES // 2, rows[0].builder
    zips = [
        vector_of(INT32)([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        rows = [
            upper.new(builder.shuffle_vector(upper.value, lower.value, order))
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for order in zips
        ]
    return rows
