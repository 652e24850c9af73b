"""Decides, for each run of a program, whether to interpret it or to launch CUDA graphs.

Each rank decides alone. That is safe because host tasks, which include all transfers, run in the
same order either way.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Hashable, Sequence

from distrt._backends import Array, Backend
from distrt._backends.graph_pool import CaptureError, GraphPool
from distrt._core.launch import launch
from distrt._core.tasks import Effect, Task
from distrt._graph.program import YIELD, Instruction, Program
from distrt._graph.replay.interpreter import (
    Interpreter,
    Resumable,
    run_steps,
    run_to_completion,
)
from distrt._graph.replay.numbers import with_device_numbers
from distrt._graph.replay.segments import Captured, CapturingRun, in_few_segments

#: A program that reads its inputs in place is captured for at most this many sets of addresses.
_MOST_CAPTURES = 16


class CapturePools:
    """The memory pools of one `nn.Graph`'s CUDA graphs, by back end and name.

    No data in a pool is needed after a call ends. Programs can therefore share a pool, by using one
    name, if the results of one are consumed before the next runs. The recordings for different
    input signatures do that.
    """

    def __init__(self) -> None:
        self._pools: dict[tuple[Backend, str], GraphPool] = {}
        self.runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self.has_warned = False

    def pool(self, backend: Backend, pool_name: str) -> GraphPool | None:
        pool = self._pools.get((backend, pool_name))
        if pool is None and (pool := backend.graph_pool()) is not None:
            self._pools[backend, pool_name] = pool
        return pool

    def release(self) -> None:
        """Drop all captures, so that an interpreted run can use their memory."""
        for runner in self.runners:
            runner.captures.clear()
        self._pools.clear()


class Runner:
    """Runs a program: first interpreted, as a warm-up, and then captured if the device allows.

    Only one run may be in progress at a time.

    For a forward-backward program, `copied` is the number of leading inputs that are copied to
    row-major memory before each run. The program never writes to its other inputs. Any other
    program reads its inputs in place, and is captured when it sees the same addresses twice.
    """

    def __init__(
        self, program: Program, pools: CapturePools, pool_name: str, *, copied: int | None = None
    ) -> None:
        self.program = program
        self._interpreter = Interpreter(program)
        self._capture_pools, self._pool_name = pools, pool_name
        self._is_forward_backward, self._copy_count = copied is not None, copied or 0
        #: The device to capture on. None if there is none, or if capturing has been given up.
        self._backend = _busiest_device(program)
        if self._backend is not None and pools.pool(self._backend, pool_name) is None:
            self._backend = None
        self.captures: dict[Hashable, Captured] = {}
        self._seen: deque[Hashable] = deque(maxlen=_MOST_CAPTURES)
        #: The program to capture and its capturable instructions, after a run under `_conditions`.
        self._prepared: tuple[Interpreter, set[Instruction]] | None = None
        self._conditions: Hashable = None
        self._tries_every_task = False
        read = {value for each in program.instructions for value in each.reads}
        #: The positions of the inputs that the device reads in place.
        self._in_place = [
            index
            for index, value in enumerate(program.inputs)
            if not self._is_forward_backward and value in read and value.backend is self._backend
        ]
        pools.runners.add(self)

    @property
    def may_use_pool(self) -> bool:
        """Whether the next run's results may lie in a pool, where later runs overwrite them."""
        return self._backend is not None and self._prepared is not None

    def __call__(self, inputs: Sequence[Array], *, captures: bool = True) -> list[Array]:
        return run_to_completion(self.running(inputs, captures=captures))

    def running(self, inputs: Sequence[Array], *, captures: bool = True) -> Resumable[list[Array]]:
        backend = self._backend
        pool = self._capture_pools.pool(backend, self._pool_name) if backend and captures else None
        if backend is None or pool is None:
            return self._interpreter.running(self._copied(inputs))
        key = pool.addresses([inputs[index] for index in self._in_place])
        conditions = pool.conditions()
        if self._prepared is None or conditions != self._conditions:
            self._seen.append(key)
            return self._warm_up(backend, conditions, self._copied(inputs))
        if (captured := self.captures.get(key)) is not None:
            return captured.running(self._copied(inputs, but_on=backend))
        if key not in self._seen or len(self.captures) == _MOST_CAPTURES:
            self._seen.append(key)
            return self._interpreter.running(self._copied(inputs))
        run = CapturingRun(*self._prepared, backend, pool)
        return self._capturing(run, key, self._copied(inputs, but_on=backend))

    def _capturing(
        self, run: CapturingRun, key: Hashable, inputs: Sequence[Array]
    ) -> Resumable[list[Array]]:
        outputs = yield from run.running(inputs, self._is_forward_backward)
        if run.failure is None:
            self.captures[key] = run.captured()
        else:
            self._fall_back(run.failure)
        return outputs

    def _copied(self, inputs: Sequence[Array], but_on: Backend | None = None) -> Sequence[Array]:
        shards = list(inputs)
        for index, value in enumerate(self.program.inputs[: self._copy_count]):
            if value.backend is not None and value.backend is not but_on:
                shards[index] = value.backend.bind(shards[index].copy)(order="C")
        return shards

    def _warm_up(
        self, backend: Backend, conditions: Hashable, inputs: Sequence[Array]
    ) -> Resumable[list[Array]]:
        """Interpret the program, so that its kernels compile, and find what can be captured."""
        self._prepared = None
        self.captures.clear()
        if self._is_forward_backward:
            self._capture_pools.release()
        instructions = with_device_numbers(self.program.instructions, backend)
        interpreter = Interpreter(dataclasses.replace(self.program, instructions=instructions))
        registers = interpreter.registers_for(inputs)
        can_capture: dict[Task, bool] = {}
        capturable = set()
        for each, step in zip(instructions, interpreter.steps, strict=True):
            operands = [registers[register] for register in step.arguments]
            launch(run_steps, [step], registers)
            if each.task is YIELD:
                yield
            if each.task.effect is not Effect.ALWAYS and each.backends == {backend}:
                if each.task not in can_capture:
                    can_capture[each.task] = self._can_capture(backend, each.task, operands)
                if can_capture[each.task]:
                    capturable.add(each)
        ordered = in_few_segments(instructions, backend, capturable)
        self._prepared = (
            Interpreter(dataclasses.replace(self.program, instructions=ordered)),
            capturable,
        )
        self._conditions = conditions
        return [registers[register] for register in interpreter.outputs]

    def _can_capture(self, backend: Backend, task: Task, operands: Sequence[Array]) -> bool:
        """Whether `task` can be captured.

        A trial capture runs no kernel but allocates the results, so it is made only when in doubt.
        """
        if task.source is None:
            # Casts, copies and fused kernels. A change of layout may involve the transport.
            is_capturable = None if task.is_local_move else True
        else:
            pool = self._capture_pools.pool(backend, self._pool_name)
            is_capturable = pool is not None and pool.can_capture(*task.source[:2])
        if is_capturable is False or (is_capturable and not self._tries_every_task):
            return is_capturable
        if (pool := backend.graph_pool()) is None:
            return False
        try:
            pool.capture(functools.partial(launch, task.run, *operands))
        except CaptureError:
            return False
        return True

    def _fall_back(self, failure: str) -> None:
        """Handle a failed capture.

        After the first failure every task gets a trial capture, so that the segments are cut around
        the faulty one. After the second, the program is interpreted for good.
        """
        self._prepared = None
        self._capture_pools.release()
        if not self._tries_every_task:
            self._tries_every_task = True
            return
        self._backend = None
        if not self._capture_pools.has_warned:
            self._capture_pools.has_warned = True
            warnings.warn(
                f"nn.Graph: a CUDA graph could not be captured ({failure}), so the kernels are "
                "launched one by one.",
                stacklevel=2,
            )


def _busiest_device(program: Program) -> Backend | None:
    counts = Counter(
        backend
        for each in program.instructions
        if each.task.effect is not Effect.ALWAYS
        for backend in each.backends
        if not backend.on_host
    )
    return max(counts, key=counts.__getitem__, default=None)
