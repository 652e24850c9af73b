"""The pass that runs products which share an input, and their gradients, as one batched product.

A batch reads each operand from one array, or from a stack: arrays that are adjacent in memory.
Nothing is copied to make a stack. `weights.py` lays out its copies that way, and a generated kernel
can write its result into one. The pass runs last, when those kernels are known.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Sequence

from distrt._backends import Array, Kernel
from distrt._core.tasks import Effect, Task
from distrt._graph.passes.fusable import elements, moves_no_data
from distrt._graph.program import Instruction, Program, Value
from distrt._ops.products.contraction import Product

#: Kernels need each array to start at a multiple of this many bytes.
_ALIGNMENT = 16
#: Products with at most this many others between them are close enough to be batched.
_NEAR = 8
#: A stack is freed as a whole, so its arrays should have similar lifetimes. Arrays of up to this
#: many elements are exempt, since one product of that size cannot fill a large GPU.
_SMALL = 1 << 21

Batch = Sequence[Instruction]


def is_product(instruction: Instruction) -> bool:
    source = instruction.task.source
    return source is not None and isinstance(source[0], Product)


def can_stack(value: Value) -> bool:
    return value.is_row_major and elements(value) * value.dtype.itemsize % _ALIGNMENT == 0


def batch_products(program: Program) -> None:
    kinds = {each: kind for each in program.instructions if (kind := _kind(each)) is not None}
    if not kinds:
        return
    batcher, products = _Batcher(program), list(kinds)
    for number, first in enumerate(products):
        if first not in kinds:
            continue
        batch, kind = [first], kinds[first]
        for other in products[number + 1 : number + 2 + _NEAR]:
            if kinds.get(other) == kind:
                # Backward meets the layers in reverse order.
                batch = next(filter(batcher.can_batch, ([*batch, other], [other, *batch])), batch)
        if len(batch) > 1 and batcher.replace(batch):
            for each in batch:
                del kinds[each]
    program.instructions = batcher.finish()


def _product_in(instruction: Instruction) -> Instruction:
    return instruction.parts[0] if instruction.parts else instruction


def _kind(instruction: Instruction) -> Hashable:
    """Return a key that is equal for products that differ only in their arrays, or else None."""
    product, rest = _product_in(instruction), instruction.parts[1:]
    if not is_product(product) or len(instruction.results) != 1:
        return None
    (result,) = instruction.results
    if any(each.task.cast is None for each in rest) or not result.is_on_device:
        return None
    assert product.task.source is not None
    op, ctx, _ = product.task.source
    # Replicas must round alike, and their programs may differ in what can be batched.
    if ctx.has_replicas or not can_stack(result):
        return None
    return op, *ctx.operands, *ctx.outputs, result.dtype


def _whole(value: Value) -> Value:
    """Return the value that `value` is a reshape of, or else `value`."""
    owner = value.owner
    is_reshape = (elements(value), value.dtype) == (elements(owner), owner.dtype)
    return owner if is_reshape and can_stack(value) and can_stack(owner) else value


class _Batcher:
    def __init__(self, program: Program) -> None:
        instructions = program.instructions
        #: The program, with a gap where a product has joined a batch.
        self._places: list[Instruction | None] = list(instructions)
        self._place = {each: index for index, each in enumerate(instructions)}
        self._writers = {value: each for each in instructions for value in each.may_place}
        #: The instructions that allocate stacks, and the array that each value is written into.
        self._allocations: dict[int, list[Instruction]] = {}
        self._targets: dict[Value, Value] = {}
        #: How many products have run when each array is made, and when it is last needed.
        self._starts: dict[Value, int] = {}
        self._ends: dict[Value, int] = {}
        time = 0
        for each in instructions:
            time += is_product(_product_in(each))
            self._starts.update(dict.fromkeys(each.results, time))
            self._ends.update((value.owner, time) for value in (*each.reads, *each.results))
        self._ends.update((value.owner, time) for value in program.outputs)

    def can_batch(self, batch: Batch) -> bool:
        columns = self._varying_operands(batch)
        missing = [column for column in columns if not self._are_in_one_stack(column)]
        # Only products that share an operand, or read an existing stack, are batched.
        if not columns or len(missing) > 1:
            return False
        return (
            all(map(self._can_make_stack, missing))
            and self._are_needed_together([each.results[0] for each in batch])
            and self._common_position(batch) is not None
        )

    def replace(self, batch: Batch) -> bool:
        """Replace the products by one instruction. Returns False if the back end has no kernel."""
        source, place = _product_in(batch[0]).task.source, self._common_position(batch)
        assert source is not None and place is not None
        op, ctx, _ = source
        kernel = ctx.backend.batched_product(op, ctx, batch[0].results[0].dtype)
        if kernel is None:
            return False
        for column in self._varying_operands(batch):
            if not self._are_in_one_stack(column):
                self._make_stack(column)
        for each in batch:
            self._places[self._place[each]] = None
        self._places[place] = _batched(batch, ctx.backend.bind(kernel))
        return True

    def finish(self) -> list[Instruction]:
        for writer in {self._writers[value] for value in self._targets}:
            writer.arguments = [*writer.arguments, *map(self._targets.get, writer.results)]
        return [
            each
            for place, instruction in enumerate(self._places)
            for each in (*self._allocations.get(place, ()), instruction)
            if each is not None
        ]

    def _varying_operands(self, batch: Batch) -> list[list[Value]]:
        columns = zip(*(each.arguments for each in batch), strict=True)
        return [list(map(_whole, column)) for column in columns if len(set(column)) > 1]

    def _are_in_one_stack(self, values: Sequence[Value]) -> bool:
        places = [self._targets.get(value, value).stack for value in values]
        return all(
            a and b and a[0] is b[0] and a[1] + 1 == b[1] for a, b in itertools.pairwise(places)
        )

    def _can_make_stack(self, values: Sequence[Value]) -> bool:
        return (
            len(set(values)) == len(values)
            and all(v in self._writers and v not in self._targets and can_stack(v) for v in values)
            and len({value.shape for value in values}) == 1
            and self._are_needed_together(values)
        )

    def _make_stack(self, values: Sequence[Value]) -> None:
        backend, shape, dtype = values[0].backend, values[0].shape, values[0].dtype
        assert backend is not None

        def allocate() -> list[Array]:
            stack = backend.empty((len(values), *shape), dtype)
            return [stack[index] for index in range(len(values))]

        targets = list(map(copy.copy, values))
        allocation = Instruction(Task("empty", allocate), [], targets, returns_many=True)
        place = min(self._place[self._writers[value]] for value in values)
        self._allocations.setdefault(place, []).append(allocation)
        for index, (value, target) in enumerate(zip(values, targets, strict=True)):
            target.stack, self._targets[value] = (allocation, index), target

    def _are_needed_together(self, values: Sequence[Value]) -> bool:
        times = ([each[value] for value in values] for each in (self._starts, self._ends))
        return elements(values[0]) <= _SMALL or all(max(t) - min(t) <= _NEAR for t in times)

    def _common_position(self, batch: Batch) -> int | None:
        """Return the position of the first or the last product, if all of them can run there."""
        first, *_, last = sorted(map(self._place.__getitem__, batch))
        between = [each for each in self._places[first:last] if each and each not in batch]
        if any(each.writes or each.task.effect is Effect.ALWAYS for each in between):
            return None
        operands = {value for each in batch for value in each.reads}
        if operands.isdisjoint(value for each in between for value in each.results):
            return first
        results, owners = {each.results[0] for each in batch}, {v.owner for v in operands}
        for each in between:
            # A fused kernel may write over an operand of which it was the last reader.
            only_reads = is_product(_product_in(each)) or moves_no_data(each)
            if any(v in results or (v.owner in owners and not only_reads) for v in each.reads):
                return None
        return last


def _batched(batch: Batch, kernel: Kernel) -> Instruction:
    width = len(batch[0].arguments)

    def run(*shards: Array) -> list[Array]:
        operands = [shards[start : start + width] for start in range(0, len(shards), width)]
        if (results := kernel(*operands)) is not None:
            return list(results)
        found = [each.task.run(*own) for each, own in zip(batch, operands, strict=True)]
        return [each[0] for each in found] if batch[0].returns_many else found

    name = " ".join(each.task.name for each in batch[0].parts or batch[:1])
    return Instruction(
        Task(f"batched[{name}]", run),
        [argument for each in batch for argument in each.arguments],
        [each.results[0] for each in batch],
        returns_many=True,
        parts=[_product_in(each) for each in batch],
    )
