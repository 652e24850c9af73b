"""Numba intrinsics that let a compiled loop work on SIMD vectors of `LANES` float32 values.

They come from `load` and `repeated`, and go to `store`. They have +, -, * and /, among themselves
and with numbers, which are rounded to float32. Other functions are written with `vectorized`.
Nothing here checks an index, and the elements that a vector covers must be adjacent in memory.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from distrt._backends.cpu.tuned import simd
from distrt._backends.cpu.tuned.simd import FLOAT, INT32, LANES, Vector, vector_of, where


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(
    lambda all_, type_: models.PrimitiveModel(all_, type_, vector_of(FLOAT))
)

_BITS_OF_ONE = 127 << 23
#: Numba has no half precision, so `arrays.raw` shows it these dtypes as integers.
_READERS: dict[Any, Callable[[Vector], Vector]] = {
    types.float32: lambda stored: stored,
    types.uint16: simd.from_bfloat16,
    types.int16: simd.from_float16,
    types.boolean: lambda stored: (stored.resized(INT32) * _BITS_OF_ONE).from_bits(),
}
_WRITERS: dict[Any, Callable[[Vector], Vector]] = {
    types.float32: lambda x: x,
    types.uint16: simd.to_bfloat16,
    types.int16: simd.to_float16,
}


def _operation(define: Callable[..., Any]) -> Any:
    """`define` takes a typing context and the argument types. It gives a signature and its code."""
    return intrinsic(define)


def _as_vector(context: Any, builder: Any, kind: Any, value: Any) -> Vector:
    if kind == _VECTOR:
        return Vector(builder, value)
    if isinstance(kind, types.Float):
        value = context.cast(builder, value, kind, types.float32)
    elif isinstance(kind, types.Integer):
        value = context.cast(builder, value, kind, types.int64)
    return Vector.repeating(builder, value)


def _for_numba(function: Callable[..., Vector], result: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = map(functools.partial(_as_vector, context, builder), signature.args, values)
        value = function(*arguments).value
        return value if result == _VECTOR else builder.extract_element(value, INT32(0))

    def define(_: Any, *kinds: Any) -> Any:
        return result(*kinds), generate

    names = ["typing_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    vars(define)["__signature__"] = inspect.Signature(parameters)
    return _operation(define)


def vectorized(function: Callable[..., Vector]) -> Any:
    """Turns a function of `simd.Vector`s into an intrinsic that Numba code can call.

    A float argument reaches it as float32 lanes, an integer as int64 lanes, a bool as truth values.
    """
    return _for_numba(function, _VECTOR)


def _define_operator(spelled: Any, compute: Callable[[Vector, Vector], Vector]) -> None:
    def result_type(a: Any, b: Any) -> Any:
        fits = all(isinstance(kind, _VectorType | types.Float) for kind in (a, b))
        return _VECTOR if fits and _VECTOR in (a, b) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = map(functools.partial(_as_vector, context, builder), signature.args, values)
        return compute(*operands).value

    type_callable(spelled)(lambda _: result_type)
    for pair in (_VectorType, _VectorType), (_VectorType, types.Float), (types.Float, _VectorType):
        lower_builtin(spelled, *pair)(generate)


for _name in ("add", "sub", "mul", "truediv"):
    for _prefix in ("", "i"):
        _define_operator(getattr(operator, _prefix + _name), getattr(operator, _name))


def _address(context: Any, builder: Any, signature: Any, values: Any, position: int = 0) -> Any:
    """The address of `array[index]`, where those are the arguments at `position` and after it."""
    array_type, index_type = signature.args[position : position + 2]
    array, given = values[position : position + 2]
    if isinstance(index_type, types.UniTuple | types.Tuple):
        parts = zip(cgutils.unpack_tuple(builder, given), index_type.types, strict=True)
    else:
        parts = zip([given], [index_type], strict=True)
    index = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
    array = context.make_array(array_type)(context, builder, array)
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


def _access(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any, Any, Any]:
    """The stored vector type, its address, the count, and whether that covers all lanes."""
    stored = vector_of(context.get_data_type(signature.args[0].dtype))
    address = builder.bitcast(_address(context, builder, signature, values), stored.as_pointer())
    count = context.cast(builder, values[2], signature.args[2], types.int64)
    return stored, address, count, builder.icmp_signed(">=", count, count.type(LANES))


def _mask(builder: Any, count: Any) -> Any:
    # Empty assembly hides the count from the optimiser. Knowing that only one lane is stored, LLVM
    # turns a store of half precision into one of four bytes.
    identity = ir.FunctionType(INT32, [INT32])
    hidden = builder.asm(identity, "", "=r,0", [builder.trunc(count, INT32)], side_effect=False)
    counts = Vector.repeating(builder, hidden)
    return (counts.positions() < counts).value


def _masked(builder: Any, action: str, stored: Any, result: Any, *arguments: Any) -> Any:
    element = "f32" if stored.element == FLOAT else f"i{stored.element.width}"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.masked.{action}.v{LANES}{element}.p0"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments)


def masked_load(builder: Any, stored: Any, address: Any, count: Any) -> Any:
    """The first `count` lanes of a vector of the type `stored`, and zeros."""
    arguments = address, INT32(1), _mask(builder, count), stored(None)
    return _masked(builder, "load", stored, stored, *arguments)


def masked_store(builder: Any, value: Any, address: Any, count: Any) -> None:
    arguments = value, address, INT32(1), _mask(builder, count)
    _masked(builder, "store", value.type, ir.VoidType(), *arguments)


@_operation
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """The elements from `array[index]` on. After the first `count`, the lanes are zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored, address, count, is_whole = _access(context, builder, signature, values)
        result = cgutils.alloca_once(builder, stored)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1), result)
            with part:
                builder.store(masked_load(builder, stored, address, count), result)
        return _READERS[array.dtype](Vector(builder, builder.load(result))).value

    return _VECTOR(array, index, count), generate


@_operation
def store(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write at most `count` lanes from `array[index]` on, rounded to the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, address, count, is_whole = _access(context, builder, signature, values)
        value = _WRITERS[array.dtype](Vector(builder, values[3])).value
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(value, address, align=1)
            with part:
                masked_store(builder, value, address, count)
        return context.get_dummy_value()

    return types.none(array, index, count, _VECTOR), generate


@_operation
def transpose_square(_: Any, target: Any, corner: Any, source: Any, origin: Any) -> Any:
    """Copy `LANES` rows of `LANES` float32 from `source[origin]` on, as columns from `corner`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def row_addresses(position: int) -> list[Any]:
            matrix = context.make_array(signature.args[position])(
                context, builder, values[position]
            )
            step, kind = builder.extract_value(matrix.strides, 0), vector_of(FLOAT).as_pointer()
            start = _address(context, builder, signature, values, position)
            offsets = [builder.mul(step, step.type(row)) for row in range(LANES)]
            return [cgutils.pointer_add(builder, start, offset, kind) for offset in offsets]

        half = LANES // 2
        zipped = [lane + side for lane in range(LANES) for side in (0, LANES)]
        orders = vector_of(INT32)(zipped[:LANES]), vector_of(INT32)(zipped[LANES:])
        rows = [builder.load(address, align=1) for address in row_addresses(2)]
        # Each perfect shuffle moves one bit of an element's row number into its column number.
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, order) for pair in pairs for order in orders]
        for row, address in zip(rows, row_addresses(0), strict=True):
            builder.store(row, address, align=1)
        return context.get_dummy_value()

    return types.none(target, corner, source, origin), generate


@_operation
def element(_: Any, array: Any, index: Any) -> Any:
    """`array[index]` as a float32, without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = builder.load(_address(context, builder, signature, values), align=1)
        if array.dtype == types.float32:
            return stored
        wide = _READERS[array.dtype](Vector.repeating(builder, stored))
        return builder.extract_element(wide.value, INT32(0))

    return types.float32(array, index), generate


def reduce_lanes(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """Combine all lanes of `x`. Every lane of the result holds the total."""
    distance = LANES
    while distance := distance // 2:
        x = combine(x, x.shuffled([lane ^ distance for lane in range(LANES)]))
    return x


def _maximum(a: Vector, b: Vector) -> Vector:
    return where(a.isnan(), a, where(a > b, a, b))


def _first(count: Vector, x: Vector, fill: Vector) -> Vector:
    return where(count.positions() < count, x, fill)


def polynomial(x: Vector, coefficients: list[float]) -> Vector:
    """The coefficients begin with the constant one."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def exponential(x: Vector) -> Vector:
    """Within two units in the last place, for x up to 88. It is zero below -87."""
    vanishes = x < -87.0
    x = where(vanishes, 0.0, x)
    # Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
    rounder = 1.5 * 2**23 + 127
    shifted = x * (1 / math.log(2)) + rounder
    power = shifted - rounder
    # The first part of the logarithm has so few digits that its product is exact.
    coarse = float(np.float16(math.log(2)))
    rest = x - power * coarse - power * (math.log(2) - coarse)
    series = polynomial(rest, [1 / math.factorial(order) for order in range(8)])
    return where(vanishes, 0.0, series * (shifted.bits() << 23).from_bits())


#: A vector with a float in every lane.
repeated = vectorized(lambda x: x)
#: `first(count, x, fill)` has the first `count` lanes of `x`, and `fill` in the others.
first = vectorized(_first)
#: This and `greatest` propagate NaN.
maximum = vectorized(_maximum)
exp = vectorized(exponential)
sqrt = vectorized(lambda x: x.sqrt())
#: The sum and the maximum of a vector's lanes.
total = _for_numba(lambda x: reduce_lanes(x, operator.add), types.float32)
greatest = _for_numba(lambda x: reduce_lanes(x, _maximum), types.float32)
