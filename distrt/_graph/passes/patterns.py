"""The pass that matches chains of ops, such as norm + add + activation, to library kernels.

The ops of a chain need not be adjacent. They are moved to the position of one of them, if no
instruction in between depends on them or writes to their operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from distrt._backends import Array, Kernel, backend_for
from distrt._backends.base import Fusion, Stage
from distrt._backends.context import KernelContext
from distrt._backends.registry import CAST
from distrt._core.tasks import Task
from distrt._graph.passes.fusable import may_run_hooks
from distrt._graph.passes.liveness import private_values
from distrt._graph.program import Instruction, Program, Value

#: A chain in which each instruction reads the previous one's first result, and then any siblings.
Run = Sequence[Instruction]


def fuse_patterns(program: Program) -> None:
    fuser = _Fuser(program)
    for instruction in program.instructions:
        if instruction.task.source is not None:
            for fusion in instruction.task.source[1].backend.fusions():
                fuser.attempt(fusion, instruction)
    program.instructions = fuser.finish()


class _Fuser:
    def __init__(self, program: Program) -> None:
        #: The program, with a gap where an instruction has become part of another.
        self._places: list[Instruction | None] = list(program.instructions)
        #: Where the work of each original instruction is done now.
        self._place = {each: index for index, each in enumerate(program.instructions)}
        self._fused: list[tuple[Fusion, Run, int]] = []
        self._readers = program.readers()
        self._outputs = set(program.outputs)
        self._private = private_values(program)

    def attempt(self, fusion: Fusion, first: Instruction) -> None:
        for run in self._runs_with_siblings(fusion, first):
            places = [self._place[each] for each in (run if fusion.may_delay else run[:1])]
            place = next((place for place in places if self._can_move_together(run, place)), None)
            if place is None or (fused := self._fuse(fusion, run, place)) is None:
                continue
            for each in run:
                self._places[self._place[each]], self._place[each] = None, place
            self._places[place] = fused
            self._fused.append((fusion, run, place))
            return

    def finish(self) -> list[Instruction]:
        # Build the kernels again: which operands are dead is certain only once no reader moves.
        for fusion, run, place in self._fused:
            self._places[place] = self._fuse(fusion, run, place)
            assert self._places[place] is not None
        return [each for each in self._places if each is not None]

    def _fuse(self, fusion: Fusion, run: Run, place: int) -> Instruction | None:
        stages = self._stages(run, place)
        kernel = fusion.build(stages)
        return None if kernel is None else _fused(run, stages, kernel)

    def _runs_with_siblings(self, fusion: Fusion, first: Instruction) -> Iterator[Run]:
        for run in self._runs(fusion.ops, first):
            readers = self._readers.get(first.arguments[0], ()) if fusion.siblings else ()
            choices = [
                [
                    each
                    for reader in readers
                    if reader not in run
                    for (each,) in self._runs([op_class], reader)
                ]
                for op_class in fusion.siblings
            ]
            yield from ([*run, *siblings] for siblings in itertools.product(*choices))

    def _runs(self, ops: Sequence[type], first: Instruction) -> Iterator[Run]:
        if _op_class(first.task) is not ops[0] or first.writes:
            return
        if self._places[self._place[first]] is not first:
            return
        if len(ops) == 1:
            yield [first]
            return
        link = first.results[0]
        for reader in self._readers.get(link, ()):
            if reader.reads.count(link) == 1:
                yield from ([first, *rest] for rest in self._runs(ops[1:], reader))

    def _can_move_together(self, run: Run, place: int) -> bool:
        links = [a for a, b in itertools.pairwise(run) if a.results[0] in b.reads]
        made = {value for each in run for value in each.results}
        inner_reads = [value for each in run for value in each.reads if value in made]
        if len(inner_reads) > len(links):
            return False
        for member in run:
            start = self._place[member]
            between = self._places[min(start, place) : max(start, place)]
            for other in (each for each in between if each is not None and each not in run):
                earlier, later = (member, other) if start < place else (other, member)
                if not set(earlier.results).isdisjoint(later.reads) or _disturbs(other, member):
                    return False
        return True

    def _stages(self, run: Run, place: int) -> list[Stage]:
        reads = [value for each in run for value in each.reads]

        def others(value: Value) -> list[Instruction]:
            return [reader for reader in self._readers.get(value, ()) if reader not in run]

        def is_donated(value: Any) -> bool:
            return (
                isinstance(value, Value)
                and value in self._private
                and reads.count(value) == 1
                and all(self._place[reader] < place for reader in others(value))
            )

        stages, link = [], None
        for each in run:
            op, ctx = _source(each.task)
            index = list(each.arguments).index(link) if link and link in each.reads else -1
            donated = [
                i for i, value in enumerate(each.arguments) if i != index and is_donated(value)
            ]
            link = each.results[0]
            is_kept = each is run[-1] or link in self._outputs or bool(others(link))
            stages.append(Stage(op, ctx, index, donated, is_kept))
        return stages


def _op_class(task: Task) -> type | None:
    """The task's entry in `Fusion.ops`, if it is an op's kernel or a cast."""
    if task.source is not None:
        return type(task.source[0])
    return None if task.cast is None else CAST


def _source(task: Task) -> tuple[Any, KernelContext]:
    if task.source is not None:
        return task.source[:2]
    assert task.cast is not None
    return None, KernelContext(backend_for(task.cast.layout.device), [], [task.cast])


def _disturbs(writer: Instruction, reader: Instruction) -> bool:
    if may_run_hooks(writer) and any(value.owner.is_external for value in reader.reads):
        return True
    # The recording cannot tell whether two external values are views of the same memory.
    return any(
        value.owner is written or (value.owner.is_external and written.is_external)
        for written in writer.writes
        for value in reader.reads
    )


def _fused(run: Run, stages: Sequence[Stage], kernel: Kernel) -> Instruction:
    arguments = [
        argument
        for each, stage in zip(run, stages, strict=True)
        for index, argument in enumerate(each.arguments)
        if index != stage.link
    ]
    kernel = stages[0].ctx.backend.bind(kernel)
    made = [value for each in run for value in each.results]
    dropped = {each.results[0] for each, s in zip(run, stages, strict=True) if not s.is_kept}
    wanted = [value not in dropped for value in made]

    def one_by_one(operands: Sequence[list[Array]]) -> list[Array]:
        results: list[Array] = []
        link = None
        for each, stage, shards in zip(run, stages, operands, strict=True):
            if stage.link >= 0:
                shards[stage.link] = link
            found = each.task.run(*shards)
            link, *rest = found if each.returns_many else [found]
            results += link, *rest
        return results

    def together(*shards: Array) -> list[Array]:
        given = iter(shards)
        operands = [
            [None if index == stage.link else next(given) for index in range(len(each.arguments))]
            for each, stage in zip(run, stages, strict=True)
        ]
        return list(itertools.compress(kernel(*operands) or one_by_one(operands), wanted))

    name = f"fused[{' '.join(each.task.name for each in run)}]"
    results = list(itertools.compress(made, wanted))
    return Instruction(Task(name, together), arguments, results, returns_many=True, parts=run)
