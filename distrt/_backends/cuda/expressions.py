"""The nodes of formulas as CUDA C++ statements.

Single ops and fused groups are both written with these, so they round alike.
"""

from __future__ import annotations

from collections.abc import Sequence

from distrt._backends.cuda.arrays import C_TYPES
from distrt._backends.fusion.formulas import COMPARISONS, PREDICATES, Node

#: The functions that C's library has under NumPy's name, with an "f" after it.
_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "erf", "hypot", "fmod"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc", "rint", "copysign"),
)
_RENAMED = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    "abs": "fabs",
    "ndtr": "normcdf",
    "power": "pow",
}
_SIGNS = {
    **COMPARISONS,
    "add": "+",
    "subtract": "-",
    "divide": "/",
    "logical_and": "&&",
    "logical_or": "||",
    "logical_xor": "!=",
}
_FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
    **{name: f"{_RENAMED.get(name, name)}f({{all}})" for name in (*_LIBRARY, *_RENAMED)},
    # The compiler never merges this product with a sum, which would skip a rounding.
    "multiply": "__fmul_rn({all})",
    "maximum": "max_or_nan({all})",
    "minimum": "min_or_nan({all})",
    "negative": "-{0}",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
    "to_float": "{0} ? 1.0f : 0.0f",
    "to_bool": "{0} != 0.0f",
    "constant": "__uint_as_float({attribute}u)",
    "round": "to_float(from_float<{attribute}>({0}))",
}
#: The nodes that a kernel can have.
NAMES = frozenset({"input", *_FORMS})


def expression(node: Node, operands: Sequence[str]) -> str:
    attribute = node.attribute
    if attribute is not None:
        attribute = C_TYPES[attribute._numpy] if node.name == "round" else hex(attribute % 2**32)
    return _FORMS[node.name].format(*operands, all=", ".join(operands), attribute=attribute)


def definition(number: int, node: Node, value: str | None = None) -> str:
    """Defines the variable of node `number`, which is v and that number."""
    value = value or expression(node, [f"v{operand}" for operand in node.operands])
    return f"const {'bool' if node.name in PREDICATES else 'float'} v{number} = {value};"
