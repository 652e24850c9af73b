"""The pass that groups instructions into generated kernels, on every device.

It walks from the last instruction to the first. An instruction joins the groups that read its
result, and those that read the same large operand, if the union can still be one kernel. A group
runs at one position in the program, and instructions outside the groups never move.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from distrt._backends.fusion.groups import Group, NotFusable, compose
from distrt._core.tasks import Effect, Task
from distrt._graph.passes.fusable import Fusable, elements, may_run_hooks, size
from distrt._graph.passes.liveness import private_values
from distrt._graph.program import YIELD, Instruction, Program, Value

#: A group may span at most this many other kernels, since it keeps its operands alive meanwhile.
_MOST_KERNELS_CROSSED = 8
_MOST_MEMBERS = 64
#: A group that must precede an instruction gets that instruction's position minus this.
_GAP = 2.0**-10
#: Stands for the memory of all external values, since any two may be views of one array.
_EXTERNAL = "external"


@dataclass(eq=False)
class _Cluster:
    """Instructions that will be one group."""

    #: In their recorded order.
    members: list[Instruction]
    #: The position at which they run, counted in recorded instructions.
    place: float


def fuse(program: Program) -> None:
    fusable = Fusable(program)
    # Grouping takes time, which is wasted if all the ops are too small to gain from it.
    if not any(_is_worth_fusing(fusable, [each, each]) for each in fusable.members):
        return
    clustering = _Clustering(fusable)
    clustering.run()
    groups: dict[Instruction, Group] = {}
    instructions = []
    for cluster in clustering.in_order():
        group = clustering.group(cluster) if _is_worth_fusing(fusable, cluster) else None
        if group is None:
            instructions += cluster
            continue
        names = " ".join(each.task.name for each in cluster)
        task = Task(f"fused[{names}]" if len(cluster) > 1 else names, _not_built)
        results = [output.operand for output in group.outputs]
        instructions.append(Instruction(task, group.inputs, results, returns_many=True))  # type: ignore[arg-type]
        groups[instructions[-1]] = group
    program.instructions = list(_with_views(instructions, program.outputs, fusable.views))
    _build_kernels(program, groups)


def _not_built(*_: object) -> None:
    raise AssertionError("A group's kernel is built when the program is complete.")


def _is_worth_fusing(fusable: Fusable, cluster: Sequence[Instruction]) -> bool:
    # Filling an array is best left to the library, which may get zeros from the system.
    if cluster[0] not in fusable.members or not cluster[-1].reads:
        return False
    backend = cluster[0].results[0].backend
    assert backend is not None
    primitives = [fusable.members[each].primitive for each in cluster]
    return backend.is_worth_fusing(primitives, max(map(size, cluster)))


def _with_views(
    instructions: Sequence[Instruction], outputs: Sequence[Value], views: dict[Value, Instruction]
) -> Iterator[Instruction]:
    """Insert each view before its first reader. A view that only groups read is dropped."""
    pending = dict(views)

    def make(values: Sequence[Value]) -> Iterator[Instruction]:
        for value in values:
            if (view := pending.pop(value, None)) is not None:
                yield from make(view.reads)
                yield view

    for instruction in instructions:
        yield from make(instruction.reads)
        yield instruction
    yield from make(outputs)


def _build_kernels(program: Program, groups: dict[Instruction, Group]) -> None:
    """Generate the groups' kernels. A result reuses the buffer of a dead operand if it can."""
    private, readers = private_values(program), program.readers()
    for instruction, group in groups.items():
        reused: dict[int, int] = {}
        for input, value in enumerate(instruction.reads):
            if value in private and readers[value][-1] is instruction:
                free = (n for n in range(len(group.outputs)) if n not in reused)
                output = next((n for n in free if group.may_overwrite(input, n)), None)
                if output is not None:
                    reused[output] = input
        backend = instruction.results[0].backend
        assert backend is not None
        kernel = backend.bind(backend.fused_kernel(group, reused))
        instruction.task = Task(instruction.task.name, kernel)
        pairs = zip(instruction.results, group.outputs, strict=True)
        instruction.may_place = [value for value, output in pairs if output.divisor is None]


class _Clustering:
    def __init__(self, fusable: Fusable) -> None:
        self._fusable, self._instructions = fusable, fusable.instructions
        self._position = {each: n for n, each in enumerate(self._instructions)}
        self._clusters = {each: _Cluster([each], n) for each, n in self._position.items()}
        self._operands = {each: fusable.operands(each) for each in fusable.members}
        self._earliest = self._nearest_writes(self._instructions, -1)
        self._latest = self._nearest_writes(self._instructions[::-1], len(self._instructions))

    def _nearest_writes(
        self, instructions: Sequence[Instruction], edge: int
    ) -> dict[Instruction, int]:
        """For each member, find the nearest earlier write or yield that it must not move past.

        Given the instructions in reverse order, this finds the nearest later one.
        """
        is_forward, found = edge < 0, {}
        closest = max if is_forward else min
        writes: dict[Hashable, int] = {}
        for each in instructions:
            position = self._position[each]
            if each in self._fusable.members:
                memory = map(_memory, each.reads)
                found[each] = closest([edge, *(writes.get(key, edge) for key in memory)])
            elif each.task is YIELD:
                edge = position
            writes.update(dict.fromkeys(map(_memory, each.writes), position))
            if each.task.effect is Effect.ALWAYS and not is_forward:
                # A transfer or a gradient-ready hook may take ownership of its operands.
                writes.update(dict.fromkeys(map(_memory, each.reads), position))
            if may_run_hooks(each):
                writes[_EXTERNAL] = position
        return found

    def run(self) -> None:
        for each in reversed(self._instructions):
            if each not in self._fusable.members:
                continue
            shared = [value for value in self._operands[each] if 2 * elements(value) >= size(each)]
            for value in (each.results[0], *shared):
                for reader in self._fusable.readers.get(value, ()):
                    is_later = self._position[reader] > self._position[each]
                    if is_later and reader in self._fusable.members:
                        self._try_merging(self._clusters[each], self._clusters[reader])

    def in_order(self) -> list[list[Instruction]]:
        clusters = dict.fromkeys(self._clusters.values())
        return [cluster.members for cluster in sorted(clusters, key=lambda each: each.place)]

    def group(self, members: Sequence[Instruction]) -> Group | None:
        inside, described = set(members), self._fusable.members
        results = [
            value
            for value in (each.results[0] for each in members)
            if value in self._fusable.outputs
            or not inside.issuperset(self._fusable.readers.get(value, ()))
        ]
        try:
            return compose({each.results[0]: described[each] for each in members}, results)
        except NotFusable:
            return None

    def _try_merging(self, first: _Cluster, second: _Cluster) -> None:
        if first is second or first.members[0].backends != second.members[0].backends:
            return
        members = sorted(first.members + second.members, key=self._position.__getitem__)
        start, end = (self._fusable.times[members[n]] for n in (0, -1))
        if len(members) > _MOST_MEMBERS or end - start > _MOST_KERNELS_CROSSED:
            return
        low, high = self._window(members)
        place = min(max(first.place, second.place), high - _GAP)
        if place > low and self.group(members) is not None:
            self._clusters.update(dict.fromkeys(members, _Cluster(members, place)))

    def _window(self, members: Sequence[Instruction]) -> tuple[float, float]:
        """Return the positions between which all of `members` can run."""
        inside, low, high = set(members), -math.inf, math.inf
        for each in members:
            producers = (self._fusable.producers.get(value) for value in self._operands[each])
            before = [self._clusters[m].place for m in producers if m and m not in inside]
            readers = self._fusable.readers.get(each.results[0], ())
            after = [self._clusters[reader].place for reader in readers if reader not in inside]
            low, high = (
                max(low, self._earliest[each], *before),
                min(high, self._latest[each], *after),
            )
        return low, high


def _memory(value: Value) -> Hashable:
    return _EXTERNAL if value.owner.is_external else value.owner
