"""The search's first run, with nothing split. It finds the ops, and what can be recomputed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from distrt._core.autograd.tape import version_of
from distrt._core.state import override
from distrt._core.tensor import pytree
from distrt._layout.sbp import B, split
from distrt._planning.observer import JobConfig
from distrt.auto._problem import Problem
from distrt.auto._shards import Shards, shards_read
from distrt.auto._splits import Trace, trace
from distrt.auto._strategy import Strategy
from distrt.auto._trial import Trials
from distrt.nn._forward_wrappers import wrapped
from distrt.nn._module import Module


def survey(problem: Problem, job: JobConfig, trials: Trials) -> tuple[Trace, list[str]]:
    """The trace, and the names of the modules that run and are safe to run twice."""
    model, mesh = problem.model, problem.placement
    is_safe: dict[str, bool] = {}

    def watch(
        name: str, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        def versions() -> list[tuple[int, int]]:
            tensors = [*pytree.flatten((args, kwargs))[0], *module.parameters(), *module.buffers()]
            return [(id(tensor), version_of(tensor)) for tensor in tensors]

        before, was_safe = versions(), is_safe.setdefault(name, True)
        result = forward(*args, **kwargs)
        is_safe[name] = was_safe and versions() == before
        return result

    def run() -> tuple[Trace, list[str], bool]:
        forward = trials.lay_out(Strategy(mesh, (B,) * len(mesh._shape)))
        # Batch norm then leaves its statistics alone, as it does when it is recomputed.
        with contextlib.ExitStack() as stack, override(is_recomputing=True):
            for name, module in model.named_modules():
                if name and problem.trains:
                    stack.enter_context(wrapped(module, functools.partial(watch, name, module)))
            shards = stack.enter_context(shards_read())
            found = trace(list(model.parameters()), forward, job.hardware)
        return found, [name for name, flag in is_safe.items() if flag], bool(shards)

    def intended_shards() -> Shards:
        """A graph's code was written for its present layouts, and other code for a split batch."""
        if problem.keeps_mesh:
            forward = trials.forward_on(problem.batch, mesh)
        else:
            forward = trials.lay_out(Strategy(mesh, (split(0),)))
        with shards_read() as shards, override(grad_enabled=problem.trains):
            result = forward()
            if problem.calls_backward:
                result.backward()
        return shards

    found, recomputable, reads_shards = trials.start(run).result()
    if reads_shards:
        trials.expected_shards = trials.start(intended_shards).result()
    return found, recomputable
