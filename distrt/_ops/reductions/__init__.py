"""Reductions, scans and sorting."""

from distrt._ops.reductions.sums import ReduceMethods, sum

__all__ = ["sum"]


class ReductionMethods(ReduceMethods):
    pass
