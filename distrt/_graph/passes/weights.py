"""The pass that casts each weight, and lays it out for convolution, once per call of a graph.

A recording casts a weight wherever it is used, and cuDNN's kernels reorder a filter in forward and
again in backward. After this pass all those uses read one copy. The copies have fixed addresses, so
that CUDA graphs can read them, and each call begins by rewriting them. A weight that the program
itself writes gets no copy, and nothing reads one in place of a weight that a hook may have changed.

The copies of weights that multiply the same input are adjacent, for `batched_products.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from distrt._backends import Array, Backend
from distrt._core.dispatch.autocast import empty_weight, is_device_filter
from distrt._core.tasks import Task
from distrt._graph.passes.batched_products import can_stack, is_product
from distrt._graph.passes.pipelining import aliases_of_written
from distrt._graph.program import GRADIENT_READY, Instruction, Value
from distrt._layout.dtypes import DType
from distrt._ops.spatial.convolution_ops import Convolution, TransposedConvolution

#: The ops whose second operand is a filter.
_CONVOLUTIONS = (Convolution, TransposedConvolution)


class _Copy(NamedTuple):
    weight: Value
    dtype: DType
    is_channels_last: bool


#: All recordings share their copies, so that each new shape of the inputs does not cost another
#: set. A recording that holds a copy also holds the weight, so no other weight can have its `id`.
_arrays: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


def prepare_weights_once(
    forward_backward: Sequence[Instruction],
    epilogue: Sequence[Instruction],
    has_backward: bool,
    repeats: bool,
    *,
    has_hooks: bool,
) -> tuple[list[Instruction], list[Instruction]]:
    """Return the instructions that write the copies, and what is left of `forward_backward`.

    `repeats` says that `forward_backward` may run several times in a call. `epilogue` runs after
    the last of those. `has_hooks` says that a finished gradient may run code that changes weights.
    """
    readers: dict[Value, list[Instruction]] = {}
    for each in (*forward_backward, *epilogue):
        for owner in dict.fromkeys(value.owner for value in each.reads):
            readers.setdefault(owner, []).append(each)

    uses: dict[_Copy, list[Instruction]] = {}
    for each in forward_backward:
        if has_hooks and each.task.name == GRADIENT_READY:
            break
        if copy := _cast_by(each, readers) or _laid_out_by(each):
            uses.setdefault(copy, []).append(each)
    changing = set().union(*aliases_of_written(forward_backward).values()) if uses else set()

    sources = {
        each.results[0]: each.arguments[0]
        for each in forward_backward
        if each.task.cast is not None
    }
    stacks: dict[Hashable, list[_Copy]] = {}
    for copy, users in uses.items():
        # Backward keeps the casts anyway, so in training a copy takes no more memory.
        if copy.weight not in changing and (has_backward or repeats or len(users) > 1):
            key = _stack_key(users[0], readers, sources)
            stacks.setdefault(key or copy, []).append(copy)

    copies: dict[Backend, list[tuple[Value, Value]]] = {}
    needless = set()
    for stack in stacks.values():
        for copy, target in zip(stack, _targets(stack), strict=True):
            assert target.backend is not None
            copies.setdefault(target.backend, []).append((target, copy.weight))
            for each in uses[copy]:
                if each.task.cast is None:
                    each.arguments = [each.arguments[0], target, *each.arguments[2:]]
                    continue
                # The cast's readers, and the views of its result, now refer to the copy.
                (result,) = each.results
                result.constant, result.stack = target.constant, target.stack
                result.is_external = True
                needless.add(each)
    writers = [_writer(backend, pairs) for backend, pairs in copies.items()]
    return writers, [each for each in forward_backward if each not in needless]


def _cast_by(instruction: Instruction, readers: dict[Value, list[Instruction]]) -> _Copy | None:
    """The copy that could replace the instruction's result, if it is a cast to half precision."""
    if instruction.task.cast is None:
        return None
    (weight,), (result,) = instruction.arguments, instruction.results
    dtype, users = result.dtype, readers.get(result, ())
    # A task without results may keep its operand, as the gradient-ready hook does.
    is_only_read = all(each.results and result not in each.writes for each in users)
    if weight.constant is None or not (dtype._is_half and users and is_only_read):
        return None
    if all(_filter_of(each) is result for each in users) and _is_reordered(weight):
        return _Copy(weight, dtype, True)
    # A cast keeps the memory order, and that order decides whether a later reshape is a view.
    return _Copy(weight, dtype, False) if weight.is_row_major else None


def _laid_out_by(instruction: Instruction) -> _Copy | None:
    """The copy that the instruction's kernel would make of its filter."""
    weight = _filter_of(instruction)
    if weight is None or weight.constant is None or not _is_reordered(weight):
        return None
    return _Copy(weight, weight.dtype, True) if weight.is_row_major else None


def _filter_of(instruction: Instruction) -> Value | None:
    source = instruction.task.source
    return instruction.arguments[1] if source and type(source[0]) in _CONVOLUTIONS else None


def _is_reordered(weight: Value) -> bool:
    assert weight.backend is not None
    return is_device_filter(weight.backend, weight.constant.shape)


def _stack_key(
    cast: Instruction, readers: dict[Value, list[Instruction]], sources: dict[Value, Value]
) -> Hashable:
    """Return a key that is equal for the weights, or biases, of like products of one input."""
    if cast.task.cast is None:
        return None
    (result,) = cast.results
    product = readers[result][0]
    if not (result.is_on_device and is_product(product) and can_stack(result)):
        return None
    input = product.arguments[0]
    if result is input or result not in product.reads:
        return None
    return sources.get(input, input), product.arguments.index(result), cast.task.cast


def _targets(stack: Sequence[_Copy]) -> list[Value]:
    """Return adjacent arrays for some copies of one shape."""
    weight, dtype, is_channels_last = stack[0]
    backend, shape = (
        weight.backend,
        weight.shape if len(stack) == 1 else (len(stack), *weight.shape),
    )
    assert backend is not None
    key = *(id(each.weight.constant) for each in stack), backend, shape, dtype, is_channels_last
    if (array := _arrays.get(key)) is None:
        array = _arrays[key] = empty_weight(backend, shape, dtype, is_channels_last)
    if len(stack) == 1:
        return [Value.holding(array)]
    targets = [Value.holding(array[index]) for index in range(len(stack))]
    for index, target in enumerate(targets):
        target.stack = array, index
    return targets


def _writer(backend: Backend, pairs: Collection[tuple[Value, Value]]) -> Instruction:
    targets, weights = zip(*pairs, strict=True)
    count = len(targets)

    def write(*arrays: Array) -> None:
        backend.copy_each(arrays[:count], arrays[count:])

    return Instruction(Task("prepare weights", write), [*targets, *weights], writes=targets)
