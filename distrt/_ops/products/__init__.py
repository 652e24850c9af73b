"""Matrix products."""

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

__all__ = [
    "addmm",
    "addmv",
    "baddbmm",
    "bmm",
    "dot",
    "einsum",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
]


class ProductMethods(MatrixMethods):
    pass
