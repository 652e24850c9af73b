"""`Vector`, a SIMD value whose operators emit LLVM vector instructions.

LLVM's own vectoriser gives up on calls to `exp`, on half precision and on a maximum that keeps NaN,
and it reorders sums by a loop's length. Spelled-out vectors have none of these limits, and LLVM
translates them for any processor.
"""

# Numba does not annotate its code generation.
# mypy: allow-untyped-calls

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features


def processor() -> tuple[str, str]:
    """The name and the features of the processor to compile for. Numba's settings override both."""
    name, features = config.CPU_NAME, config.CPU_FEATURES  # type: ignore[attr-defined]
    found = get_host_cpu_features() if features is None else features
    return name or binding.get_host_cpu_name(), found


#: The number of float32 values in one vector.
LANES = 16 if "+avx512f" in processor()[1] else 8

FLOAT = ir.FloatType()
INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)


def vector_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def _is_product(value: ir.Value) -> bool:
    return getattr(value, "opname", None) == "fmul"


def _fused(model: Vector, left: ir.Value, right: ir.Value, subtracts: bool) -> Vector:
    """A sum or difference with a product, as one multiply-add.

    Left to itself, LLVM fuses differently in the copies that it makes of a loop's body. An
    element's last bit would then depend on where a thread's range ends.
    """
    signed = model.builder.fneg if subtracts else lambda value: value
    if _is_product(right):
        return model.intrinsic("fmuladd", signed(right.operands[0]), right.operands[1], left)
    return model.intrinsic("fmuladd", *left.operands, signed(right))


def _arithmetic(on_floats: str, on_integers: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        operands = self.value, self.like(other).value
        if not self.is_float:
            return self.new(getattr(self.builder, on_integers)(*operands))
        if on_floats in ("fadd", "fsub") and any(map(_is_product, operands)):
            return _fused(self, *operands, subtracts=on_floats == "fsub")
        return self.new(getattr(self.builder, on_floats)(*operands))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Any], Vector]:
    def method(self: Vector, other: Any) -> Vector:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.new(compare(symbol, self.value, self.like(other).value))

    return method


class Vector:
    """An LLVM vector of `LANES` values. A Python number as an operand takes the vector's type."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_float = value.type.element == FLOAT

    @classmethod
    def repeating(cls, builder: ir.IRBuilder, scalar: ir.Value) -> Vector:
        blank = vector_of(scalar.type)(ir.Undefined)
        return cls(builder, builder.insert_element(blank, scalar, INT32(0))).shuffled([0] * LANES)

    def new(self, value: ir.Value) -> Vector:
        return Vector(self.builder, value)

    def like(self, other: Any) -> Vector:
        if isinstance(other, Vector):
            return other
        return self.new(self.value.type([float(other) if self.is_float else other] * LANES))

    def positions(self) -> Vector:
        """0, 1, 2 and so on, in the type of these integers."""
        return self.new(self.value.type(list(range(LANES))))

    def shuffled(self, order: Sequence[int]) -> Vector:
        indices = vector_of(INT32)(list(order))
        return self.new(self.builder.shuffle_vector(self.value, self.value, indices))

    def bits(self) -> Vector:
        return self.new(self.builder.bitcast(self.value, vector_of(INT32)))

    def from_bits(self) -> Vector:
        return self.new(self.builder.bitcast(self.value, vector_of(FLOAT)))

    def resized(self, element: ir.IntType) -> Vector:
        """Unsigned integers or truth values, as integers of another width."""
        grows = element.width > self.value.type.element.width
        resize = self.builder.zext if grows else self.builder.trunc
        return self.new(resize(self.value, vector_of(element)))

    def intrinsic(self, name: str, *operands: ir.Value) -> Vector:
        """One of LLVM's functions of float32 vectors."""
        signature = ir.FunctionType(vector_of(FLOAT), [operand.type for operand in operands])
        name = f"llvm.{name}.v{LANES}f32"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.new(self.builder.call(function, operands))

    def sqrt(self) -> Vector:
        return self.intrinsic("sqrt", self.value)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __truediv__ = _arithmetic("fdiv", "udiv")
    __and__, __or__, __xor__ = (_arithmetic("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __abs__(self) -> Vector:
        return (self.bits() & 0x7FFFFFFF).from_bits()

    def isnan(self) -> Vector:
        return self.new(self.builder.fcmp_unordered("uno", self.value, self.value))


def where(condition: Vector, chosen: Vector | float, otherwise: Vector | float) -> Vector:
    """Select lane by lane. At least one of the choices must be a `Vector`."""
    model = chosen if isinstance(chosen, Vector) else otherwise
    assert isinstance(model, Vector)
    choices = model.like(chosen).value, model.like(otherwise).value
    return model.new(model.builder.select(condition.value, *choices))


def from_bfloat16(stored: Vector) -> Vector:
    return (stored.resized(INT32) << 16).from_bits()


def to_bfloat16(x: Vector) -> Vector:
    bits = x.bits()
    nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
    return (where(x.isnan(), bits | 0x400000, nearest_even) >> 16).resized(INT16)


# LLVM's float16 conversions call into a library that Numba lacks, on processors that have no
# instruction for them. The exponent of a float32 is biased by this much more than a float16's.
_EXTRA_BIAS = (127 - 15) << 23
#: The float32 values from 0.5 to 1 are as far apart as the subnormal float16 ones.
_HALF_BITS = 126 << 23


def from_float16(stored: Vector) -> Vector:
    bits = stored.resized(INT32)
    size = bits & 0x7FFF
    subnormal = ((size | _HALF_BITS).from_bits() - 0.5).bits()
    normal = (size << 13) + _EXTRA_BIAS
    wide = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal + _EXTRA_BIAS))
    return (wide | ((bits ^ size) << 16)).from_bits()


def to_float16(x: Vector) -> Vector:
    size = abs(x)
    bits = size.bits()
    subnormal = (size + 0.5).bits() - _HALF_BITS
    nearest_even = (bits - _EXTRA_BIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    finite = where(size < 2.0**-14, subnormal, nearest_even)
    narrow = where(x.isnan(), 0x7E00, where(size < 2.0**16, finite, 0x7C00))
    return (narrow | ((x.bits() ^ bits) >> 16)).resized(INT16)
