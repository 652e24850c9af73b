"""Matrix products."""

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

__all__ = ["addmm", "addmv", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer"]


class ProductMethods(MatrixMethods):
    pass
