"""Runs a model's step without data under a candidate strategy, and measures it as a plan does.

Each run is a fork that becomes the first rank of a fake world. So nothing that the model or the
user's function does can reach the real process, or the next run.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from distrt._core.optimizers import live_optimizers
from distrt._core.state import override, state
from distrt._core.tensor import Tensor, meta, pytree, rebind, wrap
from distrt._core.trace.origins import tracking
from distrt._layout.layout import HOST, broadcast_layout, global_layout
from distrt._layout.placement import Placement
from distrt._layout.spec import Spec, make_spec
from distrt._planning import fake_world
from distrt._planning.observer import JobConfig, instances
from distrt._planning.planner import step_seconds
from distrt.auto._fork import Fork
from distrt.auto._problem import Problem
from distrt.auto._profile import Profiler
from distrt.auto._recomputation import Option, recomputation_options
from distrt.auto._shards import Shards, shards_read
from distrt.auto._strategy import Strategy
from distrt.optim import Adam

T = TypeVar("T")


class Measurement(NamedTuple):
    """The figures of one steady step, on the worst rank."""

    seconds: float
    #: The peak, by its uses.
    memory: dict[str, int]
    #: The part of `seconds` behind which no recomputation can hide.
    busy_seconds: float
    #: The parts of `seconds` that are the same under every stage of ZeRO.
    compute_seconds: float
    blocking_seconds: float
    #: What recomputing ever more modules is expected to cost and to save.
    options: list[Option]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())


class Trials:
    """Runs functions in forks, in which the model's tensors have no data."""

    def __init__(self, problem: Problem, job: JobConfig) -> None:
        self._problem, self._job = problem, job
        self._tensors = instances(Tensor)
        self._autocast, self._in_global_mode = state.autocast, state.default_layout is not None
        #: What the model's code has to get from `to_local`, if it calls that.
        self.expected_shards: Shards | None = None

    def start_trial(self, strategy: Strategy, recomputable: Sequence[str]) -> Fork[Measurement]:
        """Measure `strategy`, and the options for recomputing the modules `recomputable`."""
        return self.start(functools.partial(self._measure, strategy, recomputable))

    def start(self, function: Callable[[], T]) -> Fork[T]:
        def in_fake_world() -> T:
            job, rank = self._job, self._problem.placement._ranks[0]
            gpu = fake_world.Gpu(job.hardware.name, job.hardware.memory_bytes)
            fake_world.take_over(rank, job.gpus_per_node, gpu, self._tensors)
            return function()

        return Fork(in_fake_world)

    # The rest runs in the fork.

    def lay_out(self, strategy: Strategy) -> Callable[[], Any]:
        """Apply `strategy`, and return a function that runs the forward pass on a new batch."""
        model = self._problem.model
        for optimizer in live_optimizers.with_state_for(list(model.parameters())):
            optimizer.state.clear()
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            tensor.grad = None
            spec = make_spec(tensor._spec.shape, tensor.dtype, HOST)
            rebind(tensor, _without_values(name, spec))
        strategy.apply(model)
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor.is_meta:
                meta.allocate(tensor)
        layout = global_layout(strategy.placement, strategy.batch_sbp)

        def like(tensor: Tensor) -> Tensor:
            where = layout if tensor.ndim else layout.replicated()
            made = _without_values("the batch", make_spec(tensor._spec.shape, tensor.dtype, where))
            meta.allocate(made)
            return made.requires_grad_(tensor.requires_grad)

        return self.forward_on(pytree.map_tensors(self._problem.batch, like), strategy.placement)

    def forward_on(self, batch: Sequence[Any], mesh: Placement) -> Callable[[], Any]:
        """A function that runs the forward pass on `batch`, in the modes of the search's caller."""
        default = broadcast_layout(mesh) if self._in_global_mode else None

        def forward() -> Any:
            cache: Any = {} if self._autocast else None
            with override(autocast=self._autocast, cast_cache=cache, default_layout=default):
                return self._problem.forward(*batch)

        return forward

    def _measure(self, strategy: Strategy, recomputable: Sequence[str]) -> Measurement:
        problem, model = self._problem, self._problem.model
        # The peak must not depend on when the garbage collector happens to run.
        gc.disable()
        profiler = Profiler(self._job, strategy, problem.sample_dim)
        fake_world.listeners.append(profiler)
        forward = self.lay_out(strategy)
        profiler.mark_parameters(list(model.parameters()))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = Adam(trained) if problem.trains else None

        def passes() -> None:
            for _ in range(problem.micro_batches):
                with override(grad_enabled=problem.trains):
                    result = forward()
                if problem.calls_backward:
                    result.backward()

        # The first step makes the optimizer's state, and teaches ZeRO what to prefetch.
        if optimizer is not None:
            passes()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        # Unlike `events.listen`, this does not make every op look for its line in the user's code.
        tracking.listeners.append(profiler.transferred)
        modules = {name: model.get_submodule(name) for name in recomputable}
        with profiler.profiling(modules), shards_read() as shards:
            passes()
        if self.expected_shards not in (None, shards):
            raise RuntimeError(
                "The model calls to_local() on a tensor whose layout the search would change. Give "
                "it an sbp with to_global first, or make that code a flow.custom_op."
            )
        if optimizer is not None:
            optimizer.step()

        seen = profiler.observation()
        everyone = [seen, *seen.followers.values()]
        memory = max((each.memory for each in everyone), key=lambda uses: sum(uses.values()))
        options = recomputation_options(profiler.calls(), profiler.memory_over_time())
        seconds = profiler.compute_seconds, profiler.blocking_seconds
        busy = seen.computing + profiler.blocking_seconds
        return Measurement(step_seconds(everyone), memory, busy, *seconds, options)


def _without_values(name: str, spec: Spec) -> Tensor:
    return meta.make_meta(wrap(None, spec), meta.MissingShard(name))
