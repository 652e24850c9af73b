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
from distrt._ops.reductions.norms import NormMethods, cosine_similarity, dist, logsumexp, norm
from distrt._ops.reductions.scans import ScanMethods, cumprod, cumsum, prod
from distrt._ops.reductions.sorting import SortMethods, argsort, sort, topk
from distrt._ops.reductions.statistics import StatisticsMethods, std, std_mean, var, var_mean
from distrt._ops.reductions.sums import SumMethods, count_nonzero, mean, nanmean, nansum, sum

__all__ = [
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "cosine_similarity",
    "count_nonzero",
    "cumprod",
    "cumsum",
    "dist",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmean",
    "nansum",
    "norm",
    "prod",
    "sort",
    "std",
    "std_mean",
    "sum",
    "topk",
    "var",
    "var_mean",
]


class ReductionMethods(
    ExtremeMethods, NormMethods, ScanMethods, SortMethods, StatisticsMethods, SumMethods
):
    pass
