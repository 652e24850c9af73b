"""The search's first runs. They find the samples, the ops, and what can be recomputed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from distrt._core.autograd.tape import version_of
from distrt._core.state import override
from distrt._core.tensor import pytree
from distrt._core.trace import events
from distrt._core.trace.events import Transfer
from distrt._graph.record.bridged import Bridged
from distrt._layout.placement import Placement
from distrt._layout.sbp import B, split
from distrt._planning.observer import JobConfig
from distrt.auto._problem import Problem, SearchError
from distrt.auto._shards import Shards, shards_read
from distrt.auto._splits import Trace, run_until_backward, trace
from distrt.auto._strategy import Strategy
from distrt.auto._trial import Trials
from distrt.nn._forward_wrappers import wrapped
from distrt.nn._module import Module


def sample_dim(problem: Problem, job: JobConfig) -> int:
    """Which of a sequence's first two dimensions holds the samples.

    PyTorch's recurrent and transformer layers take the positions first, and most other models the
    samples. Ranks that split the samples exchange less in a forward pass.
    """
    if not problem.has_positions() or len(problem.placement._ranks) == 1:
        return 0
    pair = Placement(problem.placement.type, problem.placement._ranks[:2])
    trials = Trials(problem._replace(placement=pair), job)

    def moved_bytes(dim: int) -> int:
        forward, transfers = trials.lay_out(Strategy(pair, (split(dim),))), list[Transfer]()
        events.listen(transfers.append)
        run_until_backward(forward)
        # Single numbers, such as the count of a mean, move either way.
        return sum(each.nbytes for each in transfers if each.nbytes > 16)

    def run() -> int:
        by_first = moved_bytes(0)
        return int(by_first > 0 and 2 * moved_bytes(1) < by_first)

    try:
        return trials.start(run).result()
    except SearchError:
        # The model's code is tied to other ranks, or has a fault that `survey` will report.
        return 0


def survey(problem: Problem, job: JobConfig, trials: Trials) -> tuple[Trace, list[str]]:
    """The trace of a forward pass, and the modules that are safe to run twice."""
    model, mesh = problem.model, problem.placement
    is_safe: dict[str, bool] = {}

    def watch(
        name: str, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        before, was_safe = _state_of(module, (args, kwargs)), is_safe.setdefault(name, True)
        result = forward(*args, **kwargs)
        is_safe[name] = was_safe and _state_of(module, (args, kwargs)) == before
        return result

    def replicated() -> Callable[[], Any]:
        return trials.lay_out(Strategy(mesh, (B,) * len(mesh._shape)))

    def as_intended() -> Callable[[], Any]:
        """The layouts that the user's code expects: a Graph's own, or else data parallelism."""
        if problem.keeps_mesh:
            return trials.forward_on(problem.batch, mesh)
        return trials.lay_out(Strategy(mesh, (split(problem.sample_dim),)))

    def run(lay_out: Callable[[], Callable[[], Any]]) -> tuple[Trace, list[str], bool]:
        forward = lay_out()
        # Batch norm then leaves its statistics alone, as it does when it is recomputed.
        with contextlib.ExitStack() as stack, override(is_recomputing=True):
            for name, module in model.named_modules():
                if name and problem.trains:
                    stack.enter_context(wrapped(module, functools.partial(watch, name, module)))
            shards = stack.enter_context(shards_read())
            found = trace(list(model.parameters()), forward, job.hardware)
        return found, [name for name, flag in is_safe.items() if flag], bool(shards)

    def intended_shards() -> Shards:
        forward = as_intended()
        with shards_read() as shards, override(grad_enabled=problem.trains):
            result = forward()
            if problem.calls_backward:
                result.backward()
        return shards

    with contextlib.suppress(SearchError):
        found, recomputable, reads_shards = trials.start(lambda: run(replicated)).result()
        if not reads_shards:
            return found, recomputable
    # Code that calls `to_local()` expects a shard. Given the whole tensor, it may fail or compute
    # the wrong shapes, so it is traced in the layouts that it was written for.
    found, recomputable, _ = trials.start(lambda: run(as_intended)).result()
    trials.expected_shards = trials.start(intended_shards).result()
    return found, recomputable


def _state_of(module: Module, arguments: Any) -> list[object]:
    """What a second run must not change again: tensors, and counters and lists in attributes."""
    tensors = [*pytree.flatten(arguments)[0], *module.parameters(), *module.buffers()]
    found: list[object] = [(id(tensor), version_of(tensor)) for tensor in tensors]
    for each in module.modules():
        for value in vars(each._torch_module if isinstance(each, Bridged) else each).values():
            if type(value) in (int, float, list):
                found.append(len(value) if type(value) is list else value)
    return found
