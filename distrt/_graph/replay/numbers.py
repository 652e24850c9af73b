"""Moves numbers that change between runs, such as a learning rate, into device memory.

A CUDA graph freezes its kernels' arguments, so it can see a new value only through an array.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from distrt._backends import Backend
from distrt._core.tasks import Effect, Task
from distrt._graph.passes.hoisting import is_draw
from distrt._graph.program import Instruction, Value


def with_device_numbers(instructions: Sequence[Instruction], backend: Backend) -> list[Instruction]:
    """Make the device's instructions read numbers from 0-d arrays, filled by one upload per run.

    The numbers are inputs or random keys, so all are known once the keys have been drawn. A
    transfer is never captured, so its lineage argument stays on the host.
    """
    readers = {
        each
        for each in instructions
        if each.backends == {backend} and each.task.effect is not Effect.ALWAYS
    }
    reads = (value for each in instructions if each in readers for value in each.reads)
    numbers = list(dict.fromkeys(value for value in reads if value.backend is None))
    if not numbers:
        return list(instructions)
    table = _Table(backend, [value.number_dtype for value in numbers])
    cells = dict(zip(numbers, map(Value.holding, table.cells), strict=True))

    def rewritten(each: Instruction) -> Instruction:
        if each not in readers or cells.keys().isdisjoint(each.reads):
            return each
        arguments = [cells.get(a, a) if isinstance(a, Value) else a for a in each.arguments]
        return dataclasses.replace(each, arguments=arguments)

    upload = Instruction(Task("upload numbers", backend.bind(table.fill), Effect.ALWAYS), numbers)
    drawn = sum(map(is_draw, instructions))
    return [*instructions[:drawn], upload, *map(rewritten, instructions[drawn:])]


class _Table:
    """Numbers of eight bytes each, side by side on a device."""

    def __init__(self, backend: Backend, dtypes: Sequence[str]) -> None:
        self._backend = backend
        self._record = np.dtype([("", dtype) for dtype in dtypes])
        self._words = backend.bind(backend.xp.zeros)(len(dtypes), "uint64")
        self._held: bytes | None = None
        self.cells = [self._words.view(dtype)[index] for index, dtype in enumerate(dtypes)]

    def fill(self, *numbers: float) -> None:
        words = np.array([numbers], self._record).view("uint64")
        if (content := words.tobytes()) != self._held:
            self._words[...] = self._backend.from_host(words)
            self._held = content
