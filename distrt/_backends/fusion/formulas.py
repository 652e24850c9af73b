"""Scalar formulas, and tracing an op's NumPy formula to get one.

A formula is a list of nodes, each of which is a float32 or a truth value. A node has the name of
the function of NumPy or of `Backend` that it stands for, or one of these:

    input       the operand whose number is its attribute
    constant    the float32 whose bits are its attribute
    to_float    1 or 0, for a truth value
    to_bool     whether a float is not zero
    round       a float, rounded to the half precision dtype that is its attribute
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from distrt._backends.context import KernelContext
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

#: The dtypes of the arrays that generated kernels write. They can also cast from uint8.
DTYPES = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.bool_)

COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_LOGIC = ("logical_and", "logical_or", "logical_xor", "logical_not")
#: The nodes that are truth values.
PREDICATES = frozenset({*COMPARISONS, *_LOGIC, "to_bool"})
#: The nodes that have one right answer, so that NumPy and every generated kernel agree to the bit.
EXACT = PREDICATES | {
    *("input", "constant", "to_float", "round", "where", "maximum", "minimum"),
    *("add", "subtract", "multiply", "divide", "sqrt", "negative", "abs", "copysign"),
    *("floor", "ceil", "trunc", "rint"),
}


class Node(NamedTuple):
    name: str
    #: The positions of earlier nodes.
    operands: tuple[int, ...] = ()
    attribute: Any = None


class Formula(NamedTuple):
    nodes: tuple[Node, ...]
    #: The position of the result, which is a float.
    result: int

    @property
    def names(self) -> set[str]:
        return {node.name for node in self.nodes}


class Builder:
    """A growing list of nodes, in which no node occurs twice."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._positions: dict[Node, int] = {}

    def add(self, name: str, *operands: int, attribute: Hashable = None) -> int:
        if name == "to_bool" and self.nodes[operands[0]].name == "to_float":
            return self.nodes[operands[0]].operands[0]
        node = Node(name, operands, attribute)
        if node not in self._positions:
            self._positions[node] = len(self.nodes)
            self.nodes.append(node)
        return self._positions[node]

    def constant(self, number: float) -> int:
        with np.errstate(over="ignore"):
            return self.add("constant", attribute=int(np.float32(number).view(np.int32)))

    def inline(self, formula: Formula, inputs: Sequence[int]) -> int:
        """Adds the nodes of `formula`, applied to `inputs`, and returns its result."""
        new: list[int] = []
        for name, operands, attribute in formula.nodes:
            if name == "input":
                new.append(inputs[attribute])
            else:
                new.append(self.add(name, *[new[each] for each in operands], attribute=attribute))
        return new[formula.result]


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Symbol]:
    def method(*operands: Any) -> Symbol:
        if all(map(_is_bool, operands)) and name not in (*_LOGIC, *COMPARISONS):
            raise TypeError("NumPy's arithmetic on bools is not that on 0 and 1.")
        return _call(operands[0].builder, name, *(operands[::-1] if reflected else operands))

    return method


class Symbol:
    """The tracer that a formula gets in place of an array."""

    #: This makes NumPy's scalars defer to this class in `scalar * symbol`.
    __array_ufunc__ = None

    def __init__(self, builder: Builder, position: int) -> None:
        self.builder, self.position = builder, position

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(bool if self.builder.nodes[self.position].name in PREDICATES else "float32")

    def astype(self, dtype: Any, copy: bool = True) -> Symbol:
        if dtype != np.float32 and not (_is_bool(self) and np.dtype(dtype).kind == "i"):
            raise TypeError("A traced formula computes in float32.")
        return Symbol(self.builder, _as_float(self.builder, self))

    def _refuse(self, *_: object) -> Any:
        raise TypeError("A traced formula can neither branch on an array nor write to one.")

    __bool__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __neg__, __abs__ = _operator("negative"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __and__, __or__, __xor__, __invert__ = map(_operator, _LOGIC)


def _is_bool(operand: Any) -> bool:
    return isinstance(operand, bool) or getattr(operand, "dtype", None) == np.bool_


def _as_float(builder: Builder, operand: Any) -> int:
    if isinstance(operand, Symbol):
        return builder.add("to_float", operand.position) if _is_bool(operand) else operand.position
    if isinstance(operand, np.generic) and operand.itemsize > 4:
        raise TypeError("NumPy would compute in float64.")
    return builder.constant(float(operand))


def _as_bool(builder: Builder, operand: Any) -> int:
    return builder.add("to_bool", _as_float(builder, operand))


#: NumPy's functions that are written with other nodes.
_REWRITES: dict[str, Callable[..., Any]] = {
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
}


def _call(builder: Builder, name: str, *operands: Any) -> Symbol:
    if name in _REWRITES:
        return _REWRITES[name](*(Symbol(builder, _as_float(builder, each)) for each in operands))
    conditions = len(operands) if name in _LOGIC else int(name == "where")
    positions = [_as_bool(builder, each) for each in operands[:conditions]]
    positions += [_as_float(builder, each) for each in operands[conditions:]]
    return Symbol(builder, builder.add(name, *positions))


class _Library:
    """Stands in for NumPy. A back end later refuses the functions that it cannot generate."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        return functools.partial(_call, self._builder, name)


def trace(
    kernel: Callable[..., Any], ctx: KernelContext, arguments: Sequence[Any]
) -> Formula | None:
    """The formula of `kernel(ctx, *arguments)`, or None if it has none.

    A dtype among `arguments` stands for an array of that dtype, and becomes an input.
    """
    builder, inputs, symbols = Builder(), 0, []
    for argument in arguments:
        if isinstance(argument, DType):
            position = builder.add("input", attribute=inputs)
            if argument is dtypes.bool_:
                position = builder.add("to_bool", position)
            argument, inputs = Symbol(builder, position), inputs + 1
        symbols.append(argument)
    library = _Library(builder)
    # This context has no shape or indices, so a formula that depends on position fails to trace.
    stand_in = SimpleNamespace(xp=library, backend=library, dtype=ctx.dtype, operands=ctx.operands)
    try:
        with np.errstate(all="ignore"):
            position = _as_float(builder, kernel(stand_in, *symbols))
    except (AttributeError, TypeError):  # it does something that only real arrays can
        return None
    return _rounded(builder, position, ctx.outputs[0].dtype)


def conversion(dtype: DType) -> Formula:
    """The formula of a cast."""
    builder = Builder()
    return _rounded(builder, builder.add("input", attribute=0), dtype)


def _rounded(builder: Builder, position: int, dtype: DType) -> Formula:
    if dtype is dtypes.bool_:
        position = builder.add("to_float", builder.add("to_bool", position))
    elif dtype._is_half:
        position = builder.add("round", position, attribute=dtype)
    return Formula(tuple(builder.nodes), position)
