"""Finds the hardware to plan for, runs the search on one rank, and shares its outcome."""

from __future__ import annotations

import gc

from distrt import _transport as transport
from distrt import cuda
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import pytree
from distrt._layout.world import world
from distrt._planning.devices import PlanError, hardware_for
from distrt._planning.measure import memory_bytes
from distrt._planning.observer import JobConfig, planned_job
from distrt.auto._branch_and_bound import best_strategy
from distrt.auto._problem import Problem, SearchError
from distrt.auto._strategy import Strategy
from distrt.auto._survey import sample_dim
from distrt.nn._conversion import check_ranks_alike

#: The share of a real device's memory that is planned for. The rest is for what a plan does not
#: count, such as Python, the CUDA context, NCCL's buffers and fragmentation.
_USABLE = 0.9


def agreed_strategy(op: str, problem: Problem, memory: int | None) -> Strategy:
    """The best strategy for `memory` bytes per rank. All ranks call this, and all or none raise."""
    refuse_while_recording(op, "chooses layouts", "Use config.enable_auto_parallel.")
    arguments = [
        problem.placement._describe(),
        *(f"a batch of shape {each._spec.shape}" for each in pytree.flatten(problem.batch)[0]),
        *(f"{name} {each._spec.shape}" for name, each in problem.model.named_parameters()),
    ]
    check_ranks_alike(op, arguments, "arguments", "pass the same model, whole batch and placement")

    # The ranks may see different files and devices, so one of them decides. A fake rank has no
    # peer to ask.
    first = problem.placement._ranks[0]
    outcome: Strategy | str | None = None
    if world.rank == first or world.is_fake:
        try:
            job = _job_for(problem.placement.type)
            problem = problem._replace(sample_dim=sample_dim(problem, job))
            outcome = best_strategy(problem, job, memory or _default_memory(job))
        except (SearchError, PlanError, OSError) as error:
            outcome = str(error)
        # The search's objects refer to each other, and to the program's tensors.
        gc.collect()
    descriptor = transport.CollectiveDescriptor(f"{op}: waiting for the first rank's search")
    outcome = transport.current.gather_objects(transport.world_group(), descriptor, outcome)[first]
    if not isinstance(outcome, Strategy):
        raise RuntimeError(f"{op}: {outcome}")
    return outcome


def _job_for(device_type: str) -> JobConfig:
    if device_type == "cuda" and not cuda.is_available():
        raise SearchError(
            'the placement is on "cuda", but the job has no GPU. `distrt plan` can plan for one.'
        )
    if job := planned_job():
        return job
    name = cuda.get_device_name() if device_type == "cuda" else None
    hardware, host = hardware_for(device_type, name), hardware_for("cpu")
    return JobConfig(world.size, world.local_size, hardware, host)


def _default_memory(job: JobConfig) -> int:
    if world.is_fake:
        return job.hardware.memory_bytes
    return int(_USABLE * memory_bytes("cuda" if job.hardware.gpu else "cpu"))
