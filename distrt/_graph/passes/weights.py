"""The pass that casts each weight, and lays it out for convolution, once per call of a graph.

A recording casts a weight wherever it is used, and cuDNN's kernels reorder a filter in forward and
again in backward. Here all those uses read one copy instead. The copies lie at fixed addresses, so
that captured work can read them, and each call begins by writing them afresh. A weight that the
program itself writes gets no copy, so no copy is ever stale.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from distrt._backends import Array, Backend
from distrt._core.autocast import empty_weight, is_device_filter
from distrt._core.tasks import Task
from distrt._graph.phases import aliases_of_written
from distrt._graph.program import Instruction, Value
from distrt._layout import dtypes
from distrt._layout.dtypes import DType

#: The ops whose second operand is a filter.
_CONVOLUTIONS = ("convolution", "transposed_convolution")


class _Copy(NamedTuple):
    weight: Value
    dtype: DType
    is_channels_last: bool


#: All recordings share their copies, so that each new shape of the inputs does not cost another
#: set. A recording that holds a copy also holds the weight, so no other weight can have its `id`.
_arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def prepare_weights_once(
    head: Sequence[Instruction], tail: Sequence[Instruction], has_backward: bool, repeats: bool
) -> tuple[list[Instruction], list[Instruction]]:
    """Returns the instructions that write the copies, and what is left of `head`.

    `head` may run several times in a call if it `repeats`. `tail` runs after the last of those.
    """
    readers: dict[Value, list[Instruction]] = {}
    for each in (*head, *tail):
        for owner in dict.fromkeys(value.owner for value in each.reads):
            readers.setdefault(owner, []).append(each)

    uses: dict[_Copy, list[Instruction]] = {}
    for each in head:
        if copy := _cast_by(each, readers) or _laid_out_by(each):
            uses.setdefault(copy, []).append(each)
    changing = set().union(*aliases_of_written(head).values()) if uses else set()

    copies: dict[Backend, list[tuple[Value, Value]]] = {}
    needless = set()
    for copy, users in uses.items():
        # Backward keeps the casts anyway, and a GPU makes them all in one launch.
        pays = repeats or len(users) > 1 or (has_backward and copy.weight.is_on_device)
        if copy.weight in changing or not pays:
            continue
        assert copy.weight.backend is not None
        target = Value.holding(_array_for(copy, copy.weight.backend))
        copies.setdefault(copy.weight.backend, []).append((target, copy.weight))
        for each in users:
            if each.task.cast is None:
                each.arguments = [each.arguments[0], target, *each.arguments[2:]]
            else:
                # The cast's readers, and the views of its result, now refer to the copy.
                each.results[0].constant, each.results[0].is_external = target.constant, True
                needless.add(each)
    writers = [_writer(backend, pairs) for backend, pairs in copies.items()]
    return writers, [each for each in head if each not in needless]


def _cast_by(instruction: Instruction, readers: dict[Value, list[Instruction]]) -> _Copy | None:
    """The copy that could replace the instruction's result, if it is a cast to half precision."""
    if instruction.task.cast is None:
        return None
    (weight,), (result,) = instruction.arguments, instruction.results
    dtype, users = result.dtype, readers.get(result, ())
    # An instruction without results may hand its operand out, as a gradient is.
    is_only_read = all(each.results and result not in each.writes for each in users)
    if weight.constant is None or not (dtype._is_half and users and is_only_read):
        return None
    if all(_filter_of(each) is result for each in users) and _is_reordered(weight):
        return _Copy(weight, dtype, True)
    # A cast keeps the memory order, on which it depends whether a reshape is a view.
    return _Copy(weight, dtype, False) if weight.constant.flags.c_contiguous else None


def _laid_out_by(instruction: Instruction) -> _Copy | None:
    """The copy that the instruction's kernel would make of its filter."""
    weight = _filter_of(instruction)
    if weight is None or weight.constant is None or not _is_reordered(weight):
        return None
    is_row_major = weight.constant.flags.c_contiguous
    return _Copy(weight, dtypes.from_numpy(weight.constant.dtype), True) if is_row_major else None


def _filter_of(instruction: Instruction) -> Value | None:
    source = instruction.task.source
    return instruction.arguments[1] if source and source[0].name in _CONVOLUTIONS else None


def _is_reordered(weight: Value) -> bool:
    assert weight.backend is not None
    return is_device_filter(weight.backend, weight.constant.shape)


def _array_for(copy: _Copy, backend: Backend) -> Array:
    shard = copy.weight.constant
    key = id(shard), backend, shard.shape, copy.dtype, copy.is_channels_last
    if (array := _arrays.get(key)) is None:
        array = _arrays[key] = empty_weight(backend, shard.shape, copy.dtype, copy.is_channels_last)
    return array


def _writer(backend: Backend, pairs: Collection[tuple[Value, Value]]) -> Instruction:
    targets, weights = zip(*pairs, strict=True)
    count = len(targets)

    def write(*arrays: Array) -> None:
        if not backend.on_host:
            backend.copy_each(arrays[:count], arrays[count:])
            return
        # NumPy's own conversions are several times slower than the back end's.
        for target, weight in zip(arrays[:count], arrays[count:], strict=True):
            backend.assign(target, backend.cast(weight, dtypes.from_numpy(target.dtype)))

    return Instruction(Task("prepare weights", write), [*targets, *weights], writes=targets)
