"""Reductions, scans and sorting."""

from distrt._ops.reductions.bins import BinMethods, bucketize, histc, searchsorted
from distrt._ops.reductions.counting import (
    CountingMethods,
    bincount,
    isin,
    median,
    unique,
    unique_consecutive,
)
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
from distrt._ops.reductions.norms import (
    NormMethods,
    cdist,
    cosine_similarity,
    dist,
    logsumexp,
    norm,
    pairwise_distance,
)
from distrt._ops.reductions.running_extremes import (
    RunningExtremeMethods,
    cummax,
    cummin,
    logcumsumexp,
)
from distrt._ops.reductions.scans import ScanMethods, cumprod, cumsum, diff, prod
from distrt._ops.reductions.sorting import SortMethods, argsort, kthvalue, sort, topk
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
    "bincount",
    "bucketize",
    "cdist",
    "cosine_similarity",
    "count_nonzero",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "diff",
    "dist",
    "histc",
    "isin",
    "kthvalue",
    "logcumsumexp",
    "logsumexp",
    "max",
    "mean",
    "median",
    "min",
    "nanmean",
    "nansum",
    "norm",
    "pairwise_distance",
    "prod",
    "searchsorted",
    "sort",
    "std",
    "std_mean",
    "sum",
    "topk",
    "unique",
    "unique_consecutive",
    "var",
    "var_mean",
]


class ReductionMethods(
    BinMethods,
    CountingMethods,
    ExtremeMethods,
    NormMethods,
    RunningExtremeMethods,
    ScanMethods,
    SortMethods,
    StatisticsMethods,
    SumMethods,
):
    pass
