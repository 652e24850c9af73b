"""Runs a `RingOp`: the redistribution that brings its operands past each rank, a block at a time.

`_layout.ring` says which blocks a rank computes in each turn. The factors of a tensor decide when
it moves:

    it has               as an operand, it is fetched     as an output, it goes to its owners
    only the rows        before the first turn            after the last turn
    the columns          before each turn                 after each turn

Each move is an `Exchange` of index boxes between the blocks and the shards, so the shards may be
uneven, empty or replicated. Blocks come straight from their owners, and are not passed on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from distrt import _transport as transport
from distrt._backends import Array, Kernel
from distrt._backends.context import KernelContext
from distrt._core.dispatch.op import RingOp
from distrt._core.distributed.redistribute import Exchange
from distrt._core.trace import events
from distrt._core.trace.origins import tracking, with_origin
from distrt._core.trace.reasons import of_routing
from distrt._layout import dtypes
from distrt._layout.boxes import Box, box_shape, contains, whole_box, within
from distrt._layout.layout import Layout
from distrt._layout.redistribution import exchange_between
from distrt._layout.ring import COLUMNS, ROWS, Block, RingSchedule, Slot
from distrt._layout.sbp import B, P, Sbp, split
from distrt._layout.spec import Spec
from distrt._layout.world import world

#: The dimension of each of a tensor's factors.
Dims = dict[Hashable, int]


class _Key(NamedTuple):
    """An operand's or an output's position, and one of its slots."""

    position: int
    row: int | None
    column: int | None


class Ring:
    """The layouts and the schedule of a `RingOp`, which are the same on every rank."""

    def __init__(
        self, op: RingOp, operands: Sequence[Spec | None], outputs: Sequence[Sequence[int]]
    ) -> None:
        self.op, self._operands = op, operands
        rule = op.rule(*operands)
        sizes: dict[Hashable, int] = {}

        def dims_of(factors: Sequence[Hashable], shape: Sequence[int]) -> Dims:
            """A dimension of size 1 lacks its factor if an earlier operand has it longer."""
            return {
                factor: dim
                for dim, (factor, size) in enumerate(zip(factors, shape, strict=True))
                if factor is not None and (sizes.setdefault(factor, size) == size or size != 1)
            }

        self.operand_dims = [
            dims_of(factors, spec.shape) if spec else {}
            for factors, spec in zip(rule.operands, operands, strict=True)
        ]
        self.output_dims = list(map(dims_of, rule.outputs, outputs))
        assert operands[0] is not None
        self._first = operands[0].layout
        #: The factor that the first operand has split along each mesh axis, if any.
        self._split = [
            None if s._dim is None else rule.operands[0][s._dim] for s in self._first.sbp
        ]
        parts = [self._first.mesh_shape[axis] for axis in op.axes]
        self.schedule = RingSchedule(sizes[ROWS], sizes[COLUMNS], parts, op.last_diagonal())

    def operand_layouts(self) -> list[Layout]:
        """Along the ring, an operand stays as it is if its blocks can be fetched from there."""
        return [
            self._layout(dims, spec.layout.sbp if spec else (), lacking=B)
            for dims, spec in zip(self.operand_dims, self._operands, strict=True)
        ]

    def output_layouts(self) -> list[Layout]:
        """Along the ring, an output that has the rows is replicated where the first operand is."""
        replicated = [B if entry is B else P for entry in self._first.sbp]
        return [
            self._layout(dims, replicated if ROWS in dims else (), lacking=P)
            for dims in self.output_dims
        ]

    def _layout(self, dims: Dims, preferred: Sequence[Sbp], lacking: Sbp) -> Layout:
        """Along the other mesh axes, every tensor is split by the first operand's factor."""
        in_ring = [*(split(dims[factor]) for factor in (ROWS, COLUMNS) if factor in dims), B]

        def entry(axis: int, factor: Hashable) -> Sbp:
            if axis in self.op.axes:
                return preferred[axis] if preferred and preferred[axis] in in_ring else in_ring[0]
            return B if factor is None else split(dims[factor]) if factor in dims else lacking

        return self._first.with_sbp([entry(*each) for each in enumerate(self._split)])


class _Turn(NamedTuple):
    """One rank's work in one turn. A block that it has no use for is None."""

    fetches: dict[_Key, Callable[[Array], Array]]
    #: For each block, the op's kernel and its combiner.
    kernels: dict[Slot, tuple[Kernel, Kernel]]
    returns: dict[_Key, Callable[[Array], Array]]


class RingRunner:
    """This rank's part of a ring. `run` takes the operands' shards, and returns the outputs'."""

    def __init__(self, ring: Ring, ctx: KernelContext) -> None:
        self._ring, self._ctx, self._schedule = ring, ctx, ring.schedule
        placement = ctx.outputs[0].layout.placement
        assert placement is not None
        self._coordinates = placement._coordinates
        self._members = placement._ranks_along(ring.op.axes, self._coordinates[world.rank])
        #: The outputs as they are added up.
        self._sums = [spec.with_dtype(dtypes.widened(spec.dtype)) for spec in ctx.outputs]
        self._turns = [self._plan_turn(turn) for turn in range(self._schedule.size)]
        self._bound = ctx.backend.bind(self._run)

    def run(self, *shards: Any) -> Any:
        if not tracking.listeners:
            return self._bound(*shards)
        return with_origin(of_routing(self._ring.op.name, in_ring=True), self._bound, *shards)

    def _run(self, *shards: Any) -> list[Array]:
        backend = self._ctx.backend
        outputs = [self._zeros(spec) for spec in self._sums]
        blocks: dict[_Key, Array] = {}
        sums: dict[_Key, Array] = {}
        for fetches, kernels, returns in self._turns:
            blocks.update((key, fetch(shards[key.position])) for key, fetch in fetches.items())
            for slot, (compute, combine) in kernels.items():
                keys = _keys(self._ring.operand_dims, slot)
                results = compute(*(blocks.get(key, shards[key.position]) for key in keys))
                sums.update(self._combined(sums, slot, combine, results))
                del results
            blocks = {key: block for key, block in blocks.items() if key.column is None}
            for key, send in returns.items():
                backend.add_up(
                    [outputs[key.position], send(sums.pop(key, None))], outputs[key.position]
                )
        del blocks
        return [
            backend.cast(array, spec.dtype) if spec.dtype._is_half else array
            for array, spec in zip(outputs, self._ctx.outputs, strict=True)
        ]

    def _combined(
        self, sums: dict[_Key, Array], slot: Slot, combine: Kernel, results: Sequence[Array]
    ) -> dict[_Key, Array]:
        """The entries of `sums` that the block in `slot` belongs to, with its results in them."""
        keys = _keys(self._ring.output_dims, slot)
        widened = [
            self._ctx.backend.cast(result, dtypes.float32) if spec.dtype._is_half else result
            for result, spec in zip(results, self._ctx.outputs, strict=True)
        ]
        return dict(zip(keys, combine([sums.get(key) for key in keys], widened), strict=True))

    def _zeros(self, spec: Spec) -> Array:
        """A shard whose memory order is that of the strides, so that reshaping it is free."""
        assert spec.local_shape is not None
        order = sorted(range(spec.ndim), key=lambda dim: -spec.strides[dim])
        memory = self._ctx.xp.zeros(tuple(spec.local_shape[d] for d in order), spec.dtype._numpy)
        return memory.transpose([order.index(dim) for dim in range(spec.ndim)])

    # Planning

    def _plan_turn(self, turn: int) -> _Turn:
        ring, ctx = self._ring, self._ctx
        kernels = {}
        for slot, block in self._schedule.blocks(self._members.index(world.rank), turn).items():
            operands, outputs = (
                [_restricted(spec, each, block) for spec, each in zip(specs, dims, strict=True)]
                for specs, dims in (
                    (ctx.operands, ring.operand_dims),
                    (ctx.outputs, ring.output_dims),
                )
            )
            block_ctx = KernelContext(ctx.backend, operands, outputs)
            kernels[slot] = ring.op.block_kernel(block_ctx), ring.op.combiner(block_ctx)
        fetches = self._moves(ctx.operands, ring.operand_dims, turn, is_fetch=True)
        return _Turn(fetches, kernels, self._moves(self._sums, ring.output_dims, turn, False))

    def _moves(
        self, specs: Sequence[Spec | None], all_dims: Sequence[Dims], turn: int, is_fetch: bool
    ) -> dict[_Key, Callable[[Array], Array]]:
        """The fetches or the returns that are due in `turn`, in the same order on all members."""
        moves_rows = turn == (0 if is_fetch else self._schedule.size - 1)
        return {
            _Key(index, *slot): self._move(spec, dims, turn, slot, is_fetch)
            for index, (spec, dims) in enumerate(zip(specs, all_dims, strict=True))
            if spec is not None and (COLUMNS in dims or (ROWS in dims and moves_rows))
            for slot in self._schedule.slots(ROWS in dims, COLUMNS in dims)
        }

    def _move(
        self, spec: Spec, dims: Dims, turn: int, slot: Slot, is_fetch: bool
    ) -> Callable[[Array], Array]:
        """The function that takes this rank's shard to its block in `slot`, or the reverse.

        If every member's block lies in its own shard, and has no replica to reach, nothing is sent.
        """
        rank, members, backend, layout = world.rank, self._members, self._ctx.backend, spec.layout
        assert spec.box is not None
        shards = {member: layout.box(spec.shape, member) for member in members}
        due = {m: self._schedule.block(number, turn, slot) for number, m in enumerate(members)}
        blocks = {member: _box(spec.box, dims, block) for member, block in due.items() if block}
        held: Mapping[int, Box | None] = shards if is_fetch else blocks
        wanted: Mapping[int, Box | None] = blocks if is_fetch else shards
        replicas = [axis for axis in self._ring.op.axes if layout.sbp[axis] is B]
        is_local = (is_fetch or not replicas) and all(
            contains(shards[member] or (), box) for member, box in blocks.items()
        )
        if is_local and is_fetch:
            index = within(blocks[rank], spec.box) if rank in blocks else None
            return lambda shard: None if index is None else shard[index]

        def supplies(sender: int, receiver: int) -> bool:
            here, there = self._coordinates[sender], self._coordinates[receiver]
            return not is_fetch or all(here[axis] == there[axis] for axis in replicas)

        ranks = (rank,) if is_local else members
        what = "fetching" if is_fetch else "returning"
        exchange = Exchange(
            transport.group(ranks),
            transport.CollectiveDescriptor(
                f"{self._ring.op.name}: {what} block {slot} of {spec} in turn {turn} of a ring"
            ),
            backend,
            spec.dtype,
            exchange_between(ranks, rank, held.get, wanted.get, supplies),
            held.get(rank),
            wanted.get(rank),
        )

        def payload() -> events.Payload:
            everyone, own = (
                [spec.dtype.itemsize * math.prod(box_shape(box)) for box in boxes]
                for boxes in (
                    [_box(whole_box(spec.shape), dims, block) for block in due.values() if block],
                    blocks.values(),
                )
            )
            return events.Payload("exchange", sum(everyone), max(own), layout, layout, ranks)

        run = exchange.run if len(ranks) == 1 else events.reported(exchange.run, backend, payload)
        return lambda array: run(array, 0)


def _keys(all_dims: Sequence[Dims], slot: Slot) -> list[_Key]:
    """For each tensor, the key of its part of the block in `slot`."""
    return [
        _Key(index, slot[0] if ROWS in dims else None, slot[1] if COLUMNS in dims else None)
        for index, dims in enumerate(all_dims)
    ]


def _box(box: Box, dims: Dims, block: Block) -> Box:
    """`box` with the rows and the columns of `block`, as far as the tensor has those."""
    ranges = {dims.get(ROWS): block.rows, dims.get(COLUMNS): block.columns}
    return tuple(ranges.get(dim, held) for dim, held in enumerate(box))


def _restricted(spec: Any, dims: Dims, block: Block) -> Any:
    """The spec that tells a kernel that this rank holds `block`."""
    return spec.holding(_box(spec.box, dims, block)) if dims else spec
