"""Builds the function that a plan calls on this rank's shards: a tuned kernel or the formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distrt._backends import Array, Backend, Kernel
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import Op
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

Converter = Callable[[Any], Any]


def build_kernel(op: Op, ctx: KernelContext, number_dtypes: Sequence[DType | None]) -> Kernel:
    """The back end's tuned kernel or the plain formula, with its conversions on both sides.

    `number_dtypes` has the dtype that the op casts each operand to, if it does.
    """
    backend = ctx.backend
    override = backend.kernel_override(op, ctx, lambda real: build_kernel(op, real, number_dtypes))
    if override is not None:
        return override
    tuned = backend.tuned_kernel(op, ctx)
    formula = tuned or functools.partial(op.kernel, ctx)

    converters: list[tuple[int, Converter]] = []
    for index, (spec, dtype) in enumerate(zip(ctx.operands, number_dtypes, strict=True)):
        if spec is None:
            continue
        if spec.is_number and dtype is not None:
            converters.append((index, number_converter(op, dtype)))
        elif spec.dtype._is_half and op.computes and tuned is None:
            converters.append((index, functools.partial(backend.cast, dtype=dtypes.float32)))

    if not (tuned or converters) and ctx.shape and (shortcut := op.shortcut(ctx)):
        return backend.bind(shortcut)

    finishers = [_finisher(op, backend, spec) for spec in ctx.outputs]

    def finish_all(results: Sequence[Array]) -> list[Array]:
        return [finisher(result) for finisher, result in zip(finishers, results, strict=True)]

    finish = finishers[0] if len(finishers) == 1 else finish_all

    def run(*shards: Any) -> Any:
        return finish(formula(*shards))

    def convert_and_run(*shards: Any) -> Any:
        arguments = list(shards)
        for index, convert in converters:
            arguments[index] = convert(arguments[index])
        return finish(formula(*arguments))

    return backend.bind(convert_and_run if converters else run)


def zero_addend(ctx: KernelContext) -> Kernel:
    """The kernel for all but the first rank of a new partial sum, whose addends are zero."""
    return ctx.backend.bind(lambda *_: ctx.xp.zeros(ctx.shape, ctx.outputs[0].dtype._numpy))


def number_converter(op: Op, dtype: DType) -> Converter:
    """Makes the NumPy scalar that the kernel gets for a number which `op` casts to `dtype`."""
    dtype = dtypes.widened(dtype) if op.computes else dtype
    if dtype._kind is not dtypes.Kind.INTEGER:
        return dtype._numpy.type
    # Integer arithmetic wraps, and a scalar type would refuse such values on some ranks only.
    return lambda number: np.uint64(int(number) % 2**64).astype(dtype._numpy)


def _finisher(op: Op, backend: Backend, spec: Spec) -> Converter:
    """Return a function that checks the shape of a result, and casts it to the inferred dtype."""
    wanted, shape, is_scalar = spec.dtype._numpy, spec.local_shape, spec.ndim == 0

    def finish(result: Array) -> Array:
        if is_scalar:
            result = backend.xp.asarray(result)
        if result.shape != shape:
            raise AssertionError(f"{op} made a shard of shape {result.shape}, not {shape}: {spec}")
        return result if result.dtype == wanted else backend.cast(result, spec.dtype)

    return finish
