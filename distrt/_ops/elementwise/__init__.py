"""Arithmetic, comparisons and other functions of single elements."""

from distrt._ops.elementwise.arithmetic import (
    ArithmeticMethods,
    add,
    mul,
    neg,
    positive,
    pow,
    rsub,
    square,
    sub,
)
from distrt._ops.elementwise.comparisons import (
    ComparisonMethods,
    allclose,
    eq,
    equal,
    ge,
    gt,
    isclose,
    isfinite,
    isinf,
    isnan,
    isneginf,
    isposinf,
    le,
    lt,
    ne,
    result_type,
)
from distrt._ops.elementwise.division import DivisionMethods, div
from distrt._ops.elementwise.exponentials import (
    ExponentialMethods,
    exp,
    exp2,
    expm1,
    log,
    log1p,
    log2,
    log10,
    reciprocal,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
)
from distrt._ops.elementwise.logic import (
    LogicMethods,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from distrt._ops.elementwise.rectifier import RectifierMethods, relu, relu_
from distrt._ops.elementwise.rounding import (
    RoundingMethods,
    abs,
    ceil,
    copysign,
    floor,
    frac,
    round,
    sign,
    signbit,
    trunc,
)
from distrt._ops.elementwise.selection import (
    SelectionMethods,
    clamp,
    clamp_max,
    clamp_min,
    masked_fill,
    maximum,
    minimum,
    where,
)
from distrt._ops.elementwise.trigonometry import (
    TrigonometryMethods,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    deg2rad,
    hypot,
    rad2deg,
    sin,
    sinh,
    tan,
)

# The other spellings that PyTorch has.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
clip = clamp
divide = div
fix = trunc
greater = gt
greater_equal = ge
less = lt
less_equal = le
multiply = mul
negative = neg
not_equal = ne
sgn = sign
subtract = sub

__all__ = [
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "allclose",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "copysign",
    "cos",
    "cosh",
    "deg2rad",
    "div",
    "divide",
    "eq",
    "equal",
    "exp",
    "exp2",
    "expm1",
    "fix",
    "floor",
    "frac",
    "ge",
    "greater",
    "greater_equal",
    "gt",
    "hypot",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "le",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "masked_fill",
    "maximum",
    "minimum",
    "mul",
    "multiply",
    "ne",
    "neg",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "rad2deg",
    "reciprocal",
    "relu",
    "relu_",
    "result_type",
    "round",
    "rsqrt",
    "rsub",
    "sgn",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "sub",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]


class ElementwiseMethods(
    ArithmeticMethods,
    ComparisonMethods,
    DivisionMethods,
    ExponentialMethods,
    LogicMethods,
    RectifierMethods,
    RoundingMethods,
    SelectionMethods,
    TrigonometryMethods,
):
    pass
