"""The optimizer's step under ZeRO.

For the length of the step, each parameter and its gradient are replaced in place by their shards.
So any optimizer creates sharded state and communicates nothing, without knowing about ZeRO. Under
stages 1 and 2 the ranks then all-gather the partitions that they have updated. All of this runs as
tasks, so that a graph can record it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distrt import _transport as transport
from distrt._backends import Array, Backend, backend_for
from distrt._backends.plans import plan_cache
from distrt._core.distributed import buckets, zero
from distrt._core.distributed.lineages import combined
from distrt._core.distributed.zero_collectives import ZeroCollectives
from distrt._core.state import override, state
from distrt._core.tasks import Effect, Task, perform
from distrt._core.tensor import Tensor, bare_alias, storage_of
from distrt._core.tensor.mutation import write
from distrt._core.tensor.views import refresh
from distrt._core.trace import events, origins
from distrt._core.trace.origins import explicit_transfers, tracking
from distrt._layout.boxes import within
from distrt._layout.dtypes import DType
from distrt._layout.spec import Spec

_explicit = explicit_transfers("under ZeRO each rank steps its partition and gets the rest", "step")


class _Narrowed:
    """Narrows a tensor in place to its stored shard, or to its `partition`, until `restore`."""

    def __init__(self, tensor: Tensor, partition: zero.Partition | None) -> None:
        state.executor.will_read([tensor])
        self.tensor, self.partition = refresh(tensor), partition
        self.spec, self.whole, self.view = tensor._spec, tensor._data, tensor._view
        self.storage = storage_of(tensor)
        self.writes = self.storage.memory.writes
        self.narrow, take = _narrowed(self.spec, partition)
        #: `place` is the partition within the whole. `shard` is stepped: `place`, or a copy of it.
        self.place = self.shard = self.whole if take is None else perform(take, self.whole)
        tensor._spec, tensor._data, tensor._view = self.narrow, self.shard, None
        self.own_partition = zero.partition_of(tensor)
        if tensor._leaf is not None:
            tensor._leaf.partition = None

    def restore(self) -> bool:
        """Undo the narrowing. Returns whether the tensor was written, the same on all ranks."""
        tensor = self.tensor
        if tensor._storage is not self.storage:
            # The step has assigned to `.data`.
            values = bare_alias(refresh(tensor))
            tensor._spec, tensor._data, tensor._view = self.narrow, self.shard, None
            tensor._storage = self.storage
            with override(grad_enabled=False):
                write("step", tensor, values)
        tensor._spec, tensor._data, tensor._view = self.spec, self.whole, self.view
        zero.set_partition(tensor, self.own_partition)
        if self.view is not None:
            self.view.seen = self.storage.memory.writes
        return self.storage.memory.writes != self.writes


@plan_cache(4096)
def _narrowed(spec: Spec, partition: zero.Partition | None) -> tuple[Spec, Task | None]:
    """The spec of the partitions, and a task that views this rank's (None if it holds no more)."""
    narrow = spec.stored if partition is None else partition.of(spec)
    if narrow.box is None or spec.box is None or narrow.local_shape == spec.local_shape:
        return narrow, None
    return narrow, Task("view partition", operator.itemgetter(within(narrow.box, spec.box)))


class ShardedStep:
    """The context manager in which an optimizer's step runs. A nested one does nothing.

    With `copies`, strided partitions are stepped as contiguous copies, which is faster. A user's
    own step must not use that: it may write through an older alias of the parameter, and the copy
    would overwrite that write.
    """

    def __init__(self, parameters: Iterable[Tensor], *, copies: bool = True) -> None:
        self._copies = copies
        self._parameters = list(filter(zero.manages, parameters))
        self._narrowed: list[_Narrowed] = []

    def adopt(self, states: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """Make the optimizer's state tensors ordinary split tensors.

        State from `zeros_like(parameter)` outside a step would otherwise be gathered on every use.
        """
        for parameter in self._parameters:
            for value in states.get(parameter, {}).values():
                if isinstance(value, Tensor) and value is not parameter:
                    value._spec = value._spec.stored

    @_explicit
    def __enter__(self) -> None:
        for parameter in self._parameters:
            partition, grad = zero.partition_of(parameter), parameter.grad
            if grad is not None and zero.gathers_on_use(grad._spec):
                self._narrowed.append(_Narrowed(grad, None))
            elif partition and grad is not None and grad._spec.layout is parameter._spec.layout:
                self._narrowed.append(_Narrowed(grad, partition))
            self._narrowed.append(_Narrowed(parameter, partition))
        if self._copies:
            _pack(self._narrowed)

    @_explicit
    def __exit__(self, *exception: object) -> None:
        if not self._narrowed:
            return
        written = [each for each in self._narrowed if each.restore()]
        self._narrowed = []
        _unpack(written)
        partitioned = [each for each in written if each.partition is not None]
        for members, gather in _gathers(tuple([(e.narrow, e.partition) for e in partitioned])):
            tensors = [partitioned[member].tensor for member in members]
            lineage = combined([tensor._lineage for tensor in tensors])
            perform(gather, *[tensor._data for tensor in tensors], lineage)
        for each in written:
            if each.view is not None:
                # Writing a view to itself carries its new values to its base.
                with override(grad_enabled=False):
                    write("step", each.tensor, each.tensor)

    def outside(self, closure: Any) -> Any:
        """Wrap a closure so that it runs the model with the parameters restored."""
        if not (self._parameters and callable(closure)):
            return closure

        @functools.wraps(closure, updated=())
        def run(*args: Any, **kwargs: Any) -> Any:
            self.__exit__()
            try:
                return closure(*args, **kwargs)
            finally:
                self.__enter__()

        return run


def _pack(narrowed: Sequence[_Narrowed]) -> None:
    """Replace strided partitions with contiguous copies, in few kernel launches."""
    strided = [e for e in narrowed if e.place is not e.whole and not e.place.flags.c_contiguous]
    for backend, members in _by_backend(strided).items():
        dtypes = [each.spec.dtype for each in members]
        task = Task("pack partitions", backend.bind(functools.partial(_copies, backend, dtypes)))
        copies = perform(task, *[each.place for each in members])
        for each, copy in zip(members, copies, strict=True):
            each.shard = each.tensor._data = copy


def _unpack(written: Sequence[_Narrowed]) -> None:
    """Write the copies that `_pack` made back into the tensors, which are whole again."""
    packed = [each for each in written if each.shard is not each.place]
    for backend, members in _by_backend(packed).items():
        tensors = [each.tensor for each in members]
        state.executor.will_write(tensors)
        task = Task("unpack partitions", backend.bind(functools.partial(_copy_back, backend)))
        perform(task, *[each.place for each in members], *[each.shard for each in members])
        state.executor.has_written(tensors)


def _by_backend(narrowed: Sequence[_Narrowed]) -> dict[Backend, list[_Narrowed]]:
    groups: dict[Backend, list[_Narrowed]] = {}
    for each in narrowed:
        groups.setdefault(backend_for(each.spec.layout.device), []).append(each)
    return groups


def _copies(backend: Backend, dtypes: Sequence[DType], *places: Array) -> list[Array]:
    copies = [backend.empty(each.shape, dtype) for each, dtype in zip(places, dtypes, strict=True)]
    backend.copy_each(copies, places)
    return copies


def _copy_back(backend: Backend, *arrays: Array) -> list[Array]:
    """Copies the second half of `arrays` into the first half, and returns that."""
    half = len(arrays) // 2
    backend.copy_each(arrays[:half], arrays[half:])
    return list(arrays[:half])


def _all_gather(collectives: ZeroCollectives, *operands: Any) -> None:
    *wholes, lineage = operands
    with (
        collectives.timing(origins.current_origin(), "all_gather")
        if tracking.listeners
        else events.UNTIMED
    ):
        collectives.all_gather(wholes, lineage)


@plan_cache(64)
def _gathers(tensors: Sequence[tuple[Spec, zero.Partition]]) -> list[tuple[list[int], Task]]:
    """The transfers that this rank takes part in, each with the positions of its tensors."""
    sizes = [((s.layout.placement, s.dtype, part.axis), s.nbytes) for s, part in tensors]
    gathers = []
    for members in buckets.assign(sizes, buckets.BUCKET_BYTES):
        specs = [tensors[position][0] for position in members]
        axis = tensors[members[0]][1].axis
        if specs[0].box is not None and specs[0].layout.mesh_shape[axis] > 1:
            descriptor = transport.CollectiveDescriptor(
                f"step: gathering the partitions of {len(specs)} tensors "
                f"(shapes {buckets.fingerprint(specs)}), the first of them {specs[0]}"
            )
            run = functools.partial(_all_gather, ZeroCollectives(specs, axis, descriptor))
            gathers.append((members, Task("gather partitions", run, Effect.ALWAYS)))
    return gathers
