"""The intermediate representation: a flat list of tasks on this rank's shards.

Each `Value` is produced at most once, as in SSA form. In-place writes and views are described
separately, by `Instruction.writes` and `Value.root`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrt._backends import Array, Backend, backend_of
from distrt._backends.orders import memory_order
from distrt._core.tasks import Effect, Task
from distrt._layout import dtypes

#: A point at which a run is suspended, so that a pipeline can run other micro-batches.
YIELD = Task("yield", lambda: None, Effect.ALWAYS)
#: The name of the task that passes a gradient to its leaf.
GRADIENT_READY = "gradient"


class Value:
    """A shard, or a number such as half of a random key, that exists while a program runs."""

    __slots__ = (
        *("_strides", "backend", "constant", "dtype", "is_external", "kind"),
        *("is_row_major", "number_dtype", "root", "shape", "stack"),
    )

    def __init__(self, example: Array, *, is_external: bool = False) -> None:
        is_array = hasattr(example, "shape")
        self.kind = f"{example.dtype}{list(example.shape)}" if is_array else "number"
        self.shape: tuple[int, ...] = example.shape if is_array else ()
        # A random key in a device's memory is an array of uint64, which is no tensor's dtype.
        is_shard = is_array and example.dtype != "uint64"
        self.dtype = dtypes.from_numpy(example.dtype) if is_shard else dtypes.float64
        self._strides: tuple[int, ...] | None = getattr(example, "strides", None)
        self.is_row_major: bool = is_array and example.flags.c_contiguous
        #: The back end that holds the shard. None for a number.
        self.backend = backend_of(example) if is_array else None
        #: The dtype of a number when it is stored on a device.
        self.number_dtype = "float64" if isinstance(example, float) else "uint64"
        #: The value that owns the memory, if this one is a view or an alias.
        self.root: Value | None = None
        #: Whether the memory exists outside a run, as a parameter's does.
        self.is_external = is_external
        #: The array itself, if it is the same one in every run.
        self.constant: Array = None
        #: (stack, index), if the array is one of several that are adjacent in memory.
        self.stack: tuple[object, int] | None = None

    @staticmethod
    def holding(shard: Array) -> Value:
        """Return an external value that refers to `shard` in every run."""
        value = Value(shard, is_external=True)
        value.constant = shard
        return value

    @property
    def order(self) -> tuple[int, ...] | None:
        """The order of the dimensions in memory during the recording, if there was memory."""
        return None if self._strides is None else memory_order(self.shape, [self._strides])

    @property
    def is_on_device(self) -> bool:
        return self.backend is not None and not self.backend.on_host

    @property
    def owner(self) -> Value:
        return self.root or self


@dataclass(eq=False)
class Instruction:
    """One call of a task, with its arguments and results."""

    task: Task
    #: Values, and numbers and Nones that were fixed by the recording.
    arguments: Sequence[Any]
    results: Sequence[Value] = ()
    #: Whether the task returns a sequence of its results, rather than the only one.
    returns_many: bool = False
    #: The owners of the memory that it overwrites.
    writes: Sequence[Value] = ()
    #: Whether a captured run may reuse the operands' memory at once. Otherwise a task without
    #: results is assumed to keep its operands.
    releases_operands: bool = False
    #: The instructions that it replaces, if a pattern has fused them.
    parts: Sequence[Instruction] = ()
    #: The results that it can write into given arrays. Those follow the other arguments, one for
    #: each result, with None for a result that it is to allocate.
    may_place: Sequence[Value] = ()

    @property
    def reads(self) -> list[Value]:
        return [argument for argument in self.arguments if isinstance(argument, Value)]

    @property
    def backends(self) -> set[Backend]:
        """The back ends that hold its operands and results."""
        return {v.backend for v in (*self.reads, *self.results) if v.backend is not None}


@dataclass(eq=False)
class Program:
    #: The values that the caller supplies. Any other value without a producer is a constant.
    inputs: Sequence[Value]
    instructions: list[Instruction]
    outputs: Sequence[Value]
    #: The inputs whose memory the caller reads afterwards, so that writes to them are not dead.
    kept: Sequence[Value] = field(default=())

    def readers(self) -> dict[Value, list[Instruction]]:
        """Return the instructions that read each value, in program order."""
        found: dict[Value, list[Instruction]] = {}
        for instruction in self.instructions:
            for value in dict.fromkeys(instruction.reads):
                found.setdefault(value, []).append(instruction)
        return found


def listing(programs: Iterable[Program]) -> Iterator[str]:
    """Yield the lines of `print(graph)`. Values are %0, %1, ..., and constants $0, $1, ..."""
    names: dict[Value, str] = {}
    counters = {"%": itertools.count(), "$": itertools.count()}

    def name(argument: Any) -> str:
        if not isinstance(argument, Value):
            return repr(argument)
        if argument not in names:
            sign = "%" if argument.constant is None else "$"
            names[argument] = f"{sign}{next(counters[sign])}"
        return names[argument]

    for program in programs:
        yield from (f"{name(v)}: {v.kind} = input" for v in program.inputs if v not in names)
        for instruction in program.instructions:
            call = f"{instruction.task.name}({', '.join(map(name, instruction.arguments))})"
            results = ", ".join(f"{name(value)}: {value.kind}" for value in instruction.results)
            yield f"{results} = {call}" if results else call
