"""Reductions, scans and sorting."""

from distrt._ops.reductions.extremes import (
    ExtremeMethods,
    all,
    amax,
    amin,
    any,
    argmax,
    argmin,
    max,
    min,
)
from distrt._ops.reductions.norms import NormMethods, cosine_similarity, logsumexp, norm
from distrt._ops.reductions.sums import SumMethods, count_nonzero, mean, sum

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "cosine_similarity",
    "count_nonzero",
    "logsumexp",
    "max",
    "mean",
    "min",
    "norm",
    "sum",
]


class ReductionMethods(ExtremeMethods, NormMethods, SumMethods):
    pass
