"""Meta kernels, which allocate their results and scratch memory but compute nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from distrt._backends.base import Array, Kernel, Stage
from distrt._backends.context import KernelContext
from distrt._backends.fusion.groups import Group
from distrt._backends.meta.arrays import MetaArray
from distrt._backends.meta.events import listeners, note_copy
from distrt._backends.meta.memory import Block, track
from distrt._backends.meta.placeholders import NUMBER
from distrt._backends.meta.temporaries import temporary_bytes
from distrt._backends.meta.values import bool_guess_of, is_known, is_worth_computing, mark_unknown
from distrt._layout import dtypes
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

if TYPE_CHECKING:
    from distrt._backends.meta.backend import MetaBackend


def build_kernel(
    backend: MetaBackend, op: Any, ctx: KernelContext, real: Callable[[], Kernel]
) -> Kernel:
    """The meta kernel of `op`. It calls the kernel that `real` builds if the operands are real."""
    real = functools.cache(real)
    if op.selects and (not op.may_copy or op.infer(*ctx.operands).is_view):
        return _viewer(backend, ctx.outputs[0], real)
    fake = fake_kernel(backend, op, ctx)
    if not _may_compute(ctx):
        return fake

    def run(*shards: Any) -> Any:
        if not all(map(is_known, shards)):
            return fake(*shards)
        results = real()(*shards)
        for result in results if isinstance(results, list) else [results]:
            # A custom op has no values either, if its function makes a large temporary.
            if isinstance(result, np.ndarray):
                track(result)
        for listener in listeners:
            listener.ran(op, ctx)
        return results

    return run


def new_shard(backend: MetaBackend, spec: Spec) -> MetaArray:
    assert spec.local_shape is not None
    shard = MetaArray(backend, spec.local_shape, spec.dtype._numpy, spec.is_contiguous)
    shard.block.allocation.spec = spec
    return shard


def _may_compute(ctx: KernelContext) -> bool:
    if not ctx.backend.on_host or ctx.outputs[0].layout.placement is not None:
        return False
    largest = max([spec.numel for spec in ctx.operands if spec is not None], default=0)
    return all(is_worth_computing(spec.numel, spec.dtype._numpy, largest) for spec in ctx.outputs)


def _viewer(backend: MetaBackend, spec: Spec, real: Callable[[], Kernel]) -> Kernel:
    shape, dtype, is_contiguous = spec.local_shape, spec.dtype._numpy, spec.is_contiguous
    assert shape is not None

    def view(shard: Array, *numbers: int) -> Array:
        if type(shard) is MetaArray:
            return MetaArray(backend, shape, dtype, is_contiguous, shard.block)
        return real()(shard, *numbers)

    return view


def fake_kernel(backend: MetaBackend, op: Any, ctx: KernelContext) -> Kernel:
    """A kernel that only allocates, and tells the listeners that it ran."""
    outputs = ctx.outputs
    is_in_place = op.writes_operands or getattr(op, "in_place", False)
    scratch = 0 if is_in_place else temporary_bytes(op, ctx)
    gives_bools = outputs[0].dtype is dtypes.bool_ and math.prod(ctx.shape) > 0

    def run(*shards: Any) -> Any:
        if is_in_place:
            results = list(shards[: len(outputs)])
            for result in results:
                mark_unknown(result)
        else:
            results = [new_shard(backend, spec) for spec in outputs]
        if scratch:
            Block(scratch, backend.device_type)
        if gives_bools and shards:
            mark_unknown(results[0], _guess_bool(op, shards))
        for listener in listeners:
            listener.ran(op, ctx)
        return results[0] if len(results) == 1 else results

    return run


def fused(backend: MetaBackend, stages: Sequence[Stage]) -> Kernel:
    """The meta `Fusion.build`. A result that only the next stage reads takes no memory."""

    def run(*operands: Any) -> list[Array]:
        results: list[Array] = [
            new_shard(backend, spec) if index or stage.is_kept else None
            for stage in stages
            for index, spec in enumerate(stage.ctx.outputs)
        ]
        # Only the normalisation or the product is timed. The other stages share its passes over
        # memory.
        main = next(stage for stage in stages if stage.op and not stage.op.is_elementwise)
        if backend.on_host and stages[-1].op is None:
            # A product's operands are widened, and its float32 result is the cast's.
            Block(temporary_bytes(main.op, main.ctx) - results[-1].nbytes, backend.device_type)
        for listener in listeners:
            listener.ran(main.op, main.ctx)
        return results

    return run


def batched_product(backend: MetaBackend, op: Any, ctx: KernelContext, dtype: DType) -> Kernel:
    """The meta `Backend.batched_product`."""

    def run(*operands: Any) -> list[Array]:
        for _, listener in itertools.product(operands, listeners):
            listener.ran(op, ctx)
        return list(backend.empty((len(operands), *ctx.shape), dtype))

    return run


def generated(backend: MetaBackend, group: Group, reused: Mapping[int, int]) -> Kernel:
    """The meta `Backend.fused_kernel`."""

    def run(*arrays: Array) -> list[Array]:
        inputs, given = arrays[: len(group.inputs)], arrays[len(group.inputs) :]
        places = {number: inputs[input] for number, input in reused.items()}
        places |= {number: out for number, out in enumerate(given) if out is not None}
        results = [
            places[number] if number in places else new_shard(backend, output.spec)
            for number, output in enumerate(group.outputs)
        ]
        for result in results:
            mark_unknown(result)
        # It takes as long as a copy that reads and writes as many bytes.
        moved = sum(array.nbytes for array in (*inputs, *results))
        note_copy(moved // 2, backend.device_type, backend.device_type)
        return results

    return run


def _guess_bool(op: Any, shards: Sequence[Any]) -> bool:
    """Evaluate a predicate on the placeholders. Other ops pass on their first operand's guess."""
    if op.numpy_name is None:
        return bool_guess_of(shards[0])
    return bool(getattr(np, op.numpy_name)(*map(_guess, shards)))


def _guess(operand: Any) -> Any:
    if is_known(operand) and np.size(operand) == 1:
        return np.asarray(operand).item()
    return bool_guess_of(operand) if operand.dtype == bool else NUMBER
