"""Matrix products."""

from distrt._ops.products.cross import CrossMethods, cross
from distrt._ops.products.einsums import einsum, tensordot
from distrt._ops.products.matrices import (
    MatrixMethods,
    addmm,
    addmv,
    baddbmm,
    bmm,
    dot,
    matmul,
    mm,
    mv,
    outer,
)
from distrt._ops.products.solvers import SolverMethods, inverse

__all__ = [
    "addmm",
    "addmv",
    "baddbmm",
    "bmm",
    "cross",
    "dot",
    "einsum",
    "inverse",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
]


class ProductMethods(CrossMethods, MatrixMethods, SolverMethods):
    pass
