"""The passes that hoist host work out of a device's work, so that CUDA graphs are not split."""

from __future__ import annotations

import functools
from typing import Any

from distrt._backends import Array
from distrt._core.launch import launch
from distrt._core.tasks import Effect, Task
from distrt._graph.program import Instruction, Program, Value

#: The names of the tasks that use a generator, and nothing else.
KEY, SEED = "random key", "seed"


def draw_keys_first(program: Program) -> None:
    """Move all draws of random keys to the start.

    The first global draw communicates, so every rank does this, whatever its device.
    """
    program.instructions = sorted(program.instructions, key=lambda each: not is_draw(each))


def is_draw(instruction: Instruction) -> bool:
    return instruction.task.source is None and instruction.task.name in (KEY, SEED)


def upload_constants_once(program: Program) -> None:
    """Fold constants that the host would compute and upload in every run into device arrays."""
    written = {owner for each in program.instructions for owner in each.writes}
    producers: dict[Value, Instruction] = {}

    @functools.cache
    def results_of(producer: Instruction) -> list[Array]:
        found = launch(producer.task.run, *map(evaluated, producer.arguments))
        return found if producer.returns_many else [found]

    def evaluated(argument: Any) -> Any:
        if not isinstance(argument, Value):
            return argument
        return results_of(producers[argument])[producers[argument].results.index(argument)]

    for place, each in enumerate(program.instructions):
        if each.task.effect is not Effect.NONE or not all(v in producers for v in each.reads):
            continue
        if not any(value.is_on_device for value in each.results):
            producers.update({value: each for value in each.results if value.owner not in written})
        elif each.task.source is None and (each.reads or each.task.name == "constant"):
            (shard,) = results_of(each)
            program.instructions[place] = _copy_of(shard, each)
    results_of.cache_clear()


def _copy_of(shard: Array, upload: Instruction) -> Instruction:
    """Replace an upload by a copy of `shard`, since the result may later be written to."""
    kept = Value.holding(shard)
    assert kept.backend is not None
    task = Task("constant", kept.backend.bind(lambda array: array.copy()))
    return Instruction(task, [kept], upload.results)
