"""Holds each tuned kernel that a program runs to its plain formula."""

import contextlib
from unittest import mock

import numpy as np

from distrt._backends.cpu import tuned
from distrt._backends.cpu.tuned import parallel
from distrt._backends.plans import forget_plans
from distrt._core.dispatch import plan
from distrt._core.dispatch.kernels import build_kernel

#: One unit in the last place for half precision, which a sum in another order may cost.
_TOLERANCES = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
#: Masks, the indices of a pool, and the moments of float32 values.
_TOLERANCES |= {"bool": 0, "int64": 0, "float64": 1e-5}


def _reversed_dimensions(array):
    return array.T.copy().T


def _backwards_with_gaps(array):
    memory = np.zeros((*array.shape, 3), array.dtype)[..., 1]
    view = np.flip(memory)
    view[...] = array
    return view


def _off_the_cache_line(array):
    view = np.zeros(array.size + 1, array.dtype)[1:].reshape(array.shape)
    view[...] = array
    return view


def _run(kernel, shards, arrange):
    copies = [arrange(x) if isinstance(x, np.ndarray) and x.ndim else x for x in shards]
    results = kernel(*copies)
    return [results] if isinstance(results, np.ndarray) else results


def _assert_close(op, actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), op
    tolerance = (
        0 if op.name in ("dropout", "attention_dropout_mask") else _TOLERANCES[actual.dtype.name]
    )
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    floor = 1e-5 * np.median(np.abs(np.append(expected[np.isfinite(expected)], 1))) + 3e-6
    np.testing.assert_allclose(actual, expected, tolerance, tolerance and floor, err_msg=str(op))


@contextlib.contextmanager
def compared():
    """Inside, shards of any size get tuned kernels. Gives the names of the ops that have run one.

    Each call must give the plain formula's values, and the same bits from operands in other memory
    orders and on more threads.
    """
    names = set()

    def build(op, ctx, number_dtypes):
        kernel = build_kernel(op, ctx, number_dtypes)
        if ctx.backend.tuned_kernel(op, ctx) is None:
            return kernel
        with mock.patch.object(tuned, "ENABLED", False):
            formula = build_kernel(op, ctx, number_dtypes)

        def check(*shards):
            names.add(op.name)
            results = _run(kernel, shards, np.copy)
            with mock.patch.object(tuned, "ENABLED", False):
                for pair in zip(results, _run(formula, shards, np.copy), strict=True):
                    _assert_close(op, *pair)
            with mock.patch.multiple(parallel, GRAIN=1, get_num_threads=lambda: 3):
                for arrange in (_reversed_dimensions, _backwards_with_gaps, _off_the_cache_line):
                    for pair in zip(_run(kernel, shards, arrange), results, strict=True):
                        wide = (result.astype(np.float32) for result in pair)
                        np.testing.assert_array_equal(*wide, err_msg=f"{op}, {arrange.__name__}")
            return kernel(*shards)

        return check

    with (
        mock.patch.multiple(tuned, MIN_ELEMENTS=1, ENABLED=True),
        mock.patch.object(plan, "build_kernel", build),
    ):
        forget_plans()
        try:
            yield names
        finally:
            forget_plans()
