"""Builds a plan from the fake ranks' observations.

A plan is the JSON that docs/planning.md describes, which is a stable format.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from distrt._layout.formatting import format_bytes, sum_up_ranks
from distrt._planning.clock import waiting_times
from distrt._planning.devices import PlanError, find_hardware, hardware_for
from distrt._planning.observer import JobConfig, Observation, TransferKey
from distrt._planning.rank_groups import MOST_RUNS, Grouping
from distrt._planning.report import render
from distrt._planning.runner import ScriptError, observe

__all__ = ["PlanError", "ScriptError", "make_plan", "render"]

#: Keys may be added under the same version. None is removed, or changes its meaning.
VERSION = 1
#: Warn if start-up needs more than this multiple of the memory of a step.
_NOTABLY = 1.05

Json = dict[str, Any]


def make_plan(
    script: Callable[[], None],
    *,
    ranks: int,
    gpus_per_node: int | None,
    device: str | None,
    devices: Path | None,
    timeout: float,
) -> Json:
    """Plan the job that `script` runs. This process must not have made a tensor yet."""
    hardware = find_hardware(device, devices)
    gpus_per_node = gpus_per_node or hardware.gpus_per_node
    job = JobConfig(ranks, gpus_per_node, hardware, hardware_for("cpu", own_table=devices))
    seen = observe(job, script, timeout)
    first, members = seen[0], seen[0].grouping.groups

    seconds = step_seconds(seen)
    groups = [_group(group, each, seconds) for group, each in zip(members, seen, strict=True)]
    peak = max(group["peak_bytes"] for group in groups)
    startup_peak = max(group["startup_peak_bytes"] for group in groups)
    plan = {
        "version": VERSION,
        "ranks": ranks,
        "gpus_per_node": gpus_per_node,
        "nodes": math.ceil(ranks / gpus_per_node),
        "device": hardware.name,
        "device_memory_bytes": hardware.memory_bytes,
        "steps": first.steps,
        "peak_bytes": peak,
        "startup_peak_bytes": startup_peak,
        "fits": max(peak, startup_peak) <= hardware.memory_bytes,
        "estimated_step_seconds": seconds,
        "groups": groups,
        "placeholders": _placeholders(seen),
    }
    warnings = [
        *_about_the_run(job, seen),
        *_about_memory(plan),
        *_about_groups(first.grouping),
    ]
    return plan | {"warnings": warnings}


def step_seconds(seen: Sequence[Observation]) -> float:
    """The time of the job's step, given one observation for each group of ranks."""
    waits = waiting_times([each.sync_points for each in seen])
    return max(each.busy + wait for each, wait in zip(seen, waits, strict=True))


def _group(ranks: list[int], seen: Observation, seconds: float) -> Json:
    rows: dict[TransferKey, Json] = {}
    for line, nbytes, load in seen.transfers:
        amounts = {
            "count": 1,
            "bytes": nbytes,
            "inside_node_bytes": load.inside_node,
            "between_nodes_bytes": load.between_nodes,
            "estimated_seconds": load.seconds,
        }
        row = rows.setdefault(line, line._asdict() | dict.fromkeys(amounts, 0))
        for name, amount in amounts.items():
            row[name] += amount
    return {
        "ranks": ranks,
        "run_as": seen.run_as,
        "peak_bytes": sum(seen.memory.values()),
        "memory": seen.memory,
        "gradient_bytes": seen.gradients,
        "startup_peak_bytes": seen.startup_peak,
        "host_peak_bytes": seen.host_peak,
        "estimated_seconds": {
            "compute": seen.computing,
            "transfers": max(seen.busy - seen.computing, 0.0),
            "waiting": seconds - seen.busy,
        },
        "transfers": sorted(rows.values(), key=lambda row: -row["bytes"]),
    }


def _placeholders(seen: Sequence[Observation]) -> list[Json]:
    notes = {place: note for each in seen for place, note in each.notes.items()}
    rows = []
    for place, note in notes.items():
        file, _, line = place.rpartition(":")
        rows.append({"file": file, "line": int(line or 0), "note": note})
    return rows


def _about_the_run(job: JobConfig, seen: Sequence[Observation]) -> Iterator[str]:
    if seen[0].steps == 0:
        yield "The script ended without an optimizer step, so the figures are for its whole run."
    elif seen[0].steps == 1:
        yield (
            "The script ended after one optimizer step, so the figures include start-up, and later "
            "steps may need more memory. Let it make three steps."
        )
    if job.ranks > 1 and seen[0].imports_mpi:
        yield (
            "The script imports mpi4py, which has one rank in a plan and whose transfers are not "
            "counted. Take the rank and the number of ranks from flow.env."
        )
    if job.hardware.gpu and all(each.device_type == "cpu" for each in seen):
        yield (
            "The script's tensors are on the CPU. They count as if on the "
            f"{job.hardware.name}; pass --device cpu to plan for CPUs."
        )


def _about_memory(plan: Json) -> Iterator[str]:
    peak, startup = plan["peak_bytes"], plan["startup_peak_bytes"]
    room = plan["device_memory_bytes"]
    remedy = "If the model is made whole and then sharded, make it inside global_mode."
    if startup > _NOTABLY * peak or startup > room >= peak:
        verdict = ", and does not fit" if startup > room else ""
        yield f"Start-up peaks at {format_bytes(startup)}, above the step{verdict}. {remedy}"
    host = max(group["host_peak_bytes"] for group in plan["groups"])
    if host > _NOTABLY * peak:
        yield f"A rank's CPU tensors peak at {format_bytes(host)}, above the step. {remedy}"


def _about_groups(grouping: Grouping) -> Iterator[str]:
    if grouping.left_out:
        yield (
            f"Only {MOST_RUNS} groups are planned. The memory and the time of "
            f"{sum_up_ranks(grouping.left_out)} are left out, and the others' may be too low."
        )
    if grouping.is_coarse:
        yield "Shards or links differ within a group. Its first rank has the largest shards."
