"""Norms, cross products and linear systems, under the names that `torch.linalg` has for them."""

from distrt._ops.products.cross import linalg_cross as cross
from distrt._ops.products.solvers import (
    LinAlgError,
    cholesky,
    cholesky_ex,
    inv,
    solve,
    solve_triangular,
)
from distrt._ops.reductions.linalg import norm, vector_norm

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_ex",
    "cross",
    "inv",
    "norm",
    "solve",
    "solve_triangular",
    "vector_norm",
]
