"""Brings a tensor to another dtype and layout, with the cast and the move in the right order.

An op's plan uses a `Preparation` for each operand that it cannot take as it is, and explicit
conversions such as `to_global` use one through `tensor.conversion.convert`. The move itself is done
by `distributed.redistribute.mover`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from distrt._backends import Array, Kernel, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.dispatch.autocast import cached_cast
from distrt._core.distributed.redistribute import mover, only_slices
from distrt._core.executor import EAGER
from distrt._core.state import state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, storage_of, wrap
from distrt._core.trace.origins import tracking, with_origin
from distrt._core.trace.reasons import OperandMove, check_move
from distrt._layout import dtypes
from distrt._layout.digest import digest
from distrt._layout.dtypes import DType
from distrt._layout.layout import Layout
from distrt._layout.spec import Spec, make_spec
from distrt._layout.worker_guard import check_reachable


class Preparation:
    """A cast and a redistribution, either of which may be absent.

    A cast that shrinks the data runs before the transfer, so that fewer bytes move. A cast that
    does not commute with addition runs after partial sums have been added up: 70000 + -69999 must
    not overflow in float16. So there are up to three tasks: a move, the cast and another move.
    """

    def __init__(
        self,
        op: str,
        source: Spec,
        dtype: DType,
        layout: Layout,
        operand: OperandMove | None = None,
    ) -> None:
        check_reachable(op, source.layout)
        self.spec = make_spec(source.shape, dtype, layout, source.strides)
        self.dense_spec = self.spec.dense()
        self.stamp = digest(repr(self.spec)) if layout.placement is not None else 0

        self._casts = dtype is not source.dtype
        must_reduce = source.layout.is_partial and not dtypes.keeps_sums(source.dtype, dtype)
        slices = layout is source.layout or only_slices(source, layout)
        if must_reduce:
            cast_at = layout.reduced()
        elif dtype.itemsize < source.dtype.itemsize and not slices:
            cast_at = source.layout
        else:
            cast_at = layout
        self._move = (op, source, cast_at if must_reduce else layout, operand)
        #: Whether the result can be memory of the source.
        self.may_alias = slices and not self._casts
        self._before = _optional_mover(op, source, cast_at)
        self._cast = cast_task(source, cast_at, dtype)
        self._after = _optional_mover(op, make_spec(source.shape, dtype, cast_at), layout)

    def shard(self, tensor: Tensor, *, copy: bool = False) -> Array:
        """Run the tasks on `tensor`'s shard, and return the new one, or None if this rank has none.

        With `copy`, the result shares no memory with `tensor` or with autocast's cache.
        """
        if state.executor is not EAGER:
            state.executor.will_read([tensor])
        data = tensor._data
        move = self._tracked_perform() if tracking.count else perform
        if self._before is not None:
            data = move(self._before, data, tensor._lineage)
        if data is not None and (self._casts or (copy and self.may_alias)):
            if copy or self._before is not None:
                data = perform(self._cast, data)
            else:
                data = cached_cast(tensor, self.spec.dtype, self._cast)
        if self._after is not None:
            data = move(self._after, data, tensor._lineage)
        return data

    def with_move_wrapped(self, tensor: Tensor, wrapper: Callable[[Kernel], Kernel]) -> Tensor:
        """Call a preparation that is one move, with `wrapper(function)` for the move's function."""
        assert self._before is not None and self._after is None and not self._casts
        task = dataclasses.replace(self._before, run=wrapper(self._before.run))
        move = self._tracked_perform() if tracking.count else perform
        return self.result(tensor, move(task, tensor._data, tensor._lineage))

    def _tracked_perform(self) -> Callable[..., Array]:
        """`perform`, with the move's origin attached. Raises if the move is forbidden."""
        origin = check_move(*self._move)
        return perform if origin is None else functools.partial(with_origin, origin, perform)

    def __call__(self, tensor: Tensor) -> Tensor:
        """The prepared tensor, which is only to be read. Its gradient goes straight to `tensor`."""
        return self.result(tensor, self.shard(tensor))

    def result(self, tensor: Tensor, shard: Array) -> Tensor:
        """What a call returns for `tensor`, given the shard that is already prepared."""
        result = wrap(shard, self.spec, tensor._lineage)
        result._node = tensor._node
        result._output = tensor._output
        if not self._casts:
            # Sharing the version counter makes a write to a saved tensor an error on every layout.
            result._storage = storage_of(tensor)
        return result


preparation = plan_cache(4096)(Preparation)


def _optional_mover(op: str, source: Spec, target: Layout) -> Task | None:
    """The task that redistributes shards of `source` to `target`, or None if they are there."""
    if source.layout is target:
        return None
    is_local = target.placement is None or only_slices(source, target)
    name = f"{'take' if is_local else 'move'} {source.layout} to {target}"
    effect = Effect.NONE if is_local else Effect.ALWAYS
    move = None if is_local else (source.layout, target)
    run = mover(op, source.contiguous(), target)
    return Task(name, run, effect, move=move, is_local_move=is_local)


def cast_task(source: Spec, layout: Layout, dtype: DType) -> Task:
    backend = backend_for(layout.device)
    run = backend.bind(lambda shard: backend.cast(shard, dtype))
    name = "copy" if dtype is source.dtype else "cast"
    return Task(name, run, cast=make_spec(source.shape, dtype, layout, source.strides))
