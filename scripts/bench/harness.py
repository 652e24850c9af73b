"""Timing contenders against each other on the ranks of one job.

The machines that this runs on are noisy, so the contenders take turns in short rounds, and a
figure is the median over the rounds of the slowest rank's time.
"""

from __future__ import annotations

import importlib
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import distrt as flow

# isort: split
import torch
import torch.distributed as dist
from mpi4py import MPI

COMM = MPI.COMM_WORLD
RANK, WORLD = flow.env.get_rank(), flow.env.get_world_size()


@contextmanager
def peers_on_one_thread() -> Iterator[None]:
    """Starts PyTorch's gloo on the same ranks, and gives both sides one thread each."""
    use_threads(1)
    with peer_ranks("gloo"):
        say(f"{describe_machine()}; {WORLD} ranks, one thread each\n")
        yield


def use_threads(count: int) -> None:
    # Starting Numba's threads sets OpenMP's count, which is PyTorch's too, so that comes first.
    importlib.import_module("numba")
    flow.set_num_threads(count)
    torch.set_num_threads(count)


@contextmanager
def peer_ranks(backend: str) -> Iterator[None]:
    """Makes the ranks of this job PyTorch's too."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(COMM.bcast(folder)) / "store"
        dist.init_process_group(backend, store.as_uri(), rank=RANK, world_size=WORLD)
        yield
        dist.destroy_process_group()
        COMM.Barrier()


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = [f"{name} {metadata.version(name)}" for name in ("numpy", "mpi4py", "torch")]
    processor = models[0] if models else platform.machine()
    return f"{processor}, {os.cpu_count()} cores; {', '.join(versions)}"


def _seconds_per_call(work: Callable[[], object], calls: int) -> float:
    COMM.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return COMM.allreduce(time.perf_counter() - start, op=MPI.MAX) / calls


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15, round_seconds: float = 0.04
) -> dict[str, float]:
    """Each contender's seconds per call."""
    calls = {}
    for name, work in contenders.items():
        _seconds_per_call(work, 2)
        calls[name] = max(1, int(round_seconds / _seconds_per_call(work, 2)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(_seconds_per_call(work, calls[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def take_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float, rest: float
) -> dict[str, list[float]]:
    """The time of each single call: `rounds` per contender, and more until `seconds` are over.

    Each call follows `rest` seconds in which the threads of the one before can stop spinning.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.monotonic() + seconds
    while rounds > 0 or COMM.bcast(time.monotonic() < end):
        rounds -= 1
        for name, work in contenders.items():
            time.sleep(rest)
            times[name].append(_seconds_per_call(work, 1))
    return times


@dataclass
class Targets:
    """Prints each figure beside its target, and remembers whether all were met."""

    all_met: bool = True

    def check(self, work: str, figure: str, target: str, is_met: bool) -> None:
        self.all_met &= is_met
        say(f"{work:<26} {figure:<58} {target:<14} {'met' if is_met else 'MISSED'}")

    def speedup(self, work: str, ours: float, peer: str, theirs: float, at_least: float) -> None:
        figure = f"{_both(ours, peer, theirs)} {theirs / ours:6.2f}x as fast"
        self.check(work, figure, f"at least {at_least:g}", theirs / ours >= at_least)

    def overhead(self, work: str, ours: float, peer: str, theirs: float, at_most: float) -> None:
        figure = f"{_both(ours, peer, theirs)} {ours / theirs:6.2f}x its time"
        self.check(work, figure, f"at most {at_most:g}", ours / theirs <= at_most)


def _both(ours: float, peer: str, theirs: float) -> str:
    return f"{ours * 1e6:9.1f} us  {peer:>8} {theirs * 1e6:9.1f} us"


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)
