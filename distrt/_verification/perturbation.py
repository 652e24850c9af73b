"""Adds errors like those of rounding to a run on one rank, to see how far they carry.

Ranks add up in another order than one rank does. That is as if each addend and the sum had a small
relative error, so those are the errors that are added. Other ops are left alone: they round alike
on any number of ranks, and a program may rely on that, as `x == x.max()` does.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from distrt._backends import Backend, Kernel
from distrt._core.dispatch.op import Op, Source
from distrt._core.tasks import Task
from distrt._layout import dtypes
from distrt._layout.rule import BoundRule
from distrt._layout.sbp import P
from distrt._layout.spec import Spec
from distrt._ops.attention.primitives import AttentionOp
from distrt._ops.creation.limits import finfo
from distrt._ops.reductions.scans import Scan
from distrt._ops.spatial.batch_norm_ops import BatchNorm
from distrt._ops.spatial.batch_statistics import BatchNormStats

#: The ops whose sums the ranks combine in another way than as a partial sum.
_COMBINED = (AttentionOp, BatchNorm, BatchNormStats, Scan)


class Perturbation(NamedTuple):
    """What a perturbed run is asked to do."""

    seed: int
    #: The size of the errors, in units of the dtype's spacing. A negative one mirrors them. Half
    #: precision has no digits to spare, and always gets 1 or -1.
    size: int
    #: The run ends after this many records, since errors can keep a loop from converging.
    most_records: int


class Errors:
    """Makes the kernels of a perturbed run."""

    def __init__(self, perturbation: Perturbation) -> None:
        self._generator, self._size = np.random.default_rng(perturbation.seed), perturbation.size

    def kernel_for(self, task: Task) -> Kernel | None:
        """Return the task's kernel with errors, if its op adds up."""
        if task.source is None:
            return None
        op, ctx, _ = task.source
        if not _adds_up(op, list(ctx.operands), list(ctx.outputs)):
            return None
        run, backend = task.run, ctx.backend

        def perturbed(*operands: Any) -> Any:
            result = run(*[self._with_errors(backend, operand) for operand in operands])
            if isinstance(result, list | tuple):
                return type(result)(self._with_errors(backend, each) for each in result)
            return self._with_errors(backend, result)

        return perturbed

    def _with_errors(self, backend: Backend, array: Any) -> Any:
        if not isinstance(array, backend.xp.ndarray) or array.dtype == np.uint64:
            return array
        dtype = dtypes.from_numpy(array.dtype)
        if not dtype.is_floating_point:
            return array
        values = backend.to_host(array).astype(dtypes.widened(dtype)._numpy)
        size = finfo(dtype).eps * self._size
        size /= abs(self._size) if dtype._is_half else 1
        noise = self._generator.random(values.shape, np.float32) - np.float32(0.5)
        noise = (noise + np.copysign(np.float32(0.5), noise)) * np.float32(size)
        # Whole numbers, such as counts and masks, add up exactly in any order.
        np.add(values, values * noise, out=values, where=values != np.rint(values))
        return backend.from_host(values.astype(array.dtype, copy=False))


def _adds_up(op: Op, operands: list[Spec | None], outputs: list[Spec]) -> bool:
    """Whether splitting the op's operands can make the ranks add up their results."""
    if isinstance(op, Source) or not outputs[0].dtype.is_floating_point or op.selects:
        return False
    if isinstance(op, _COMBINED):
        return True
    shapes = [None if spec is None or spec.is_number else spec.shape for spec in operands]
    rule = BoundRule(op.rule(*operands), shapes, [spec.shape for spec in outputs])
    return any(each.factor is not None and P in each.outputs for each in rule.signatures())
