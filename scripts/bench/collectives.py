"""The bytes that collectives send between hosts, and the messages that a rank sends for them.

python scripts/bench/collectives.py bytes       # as root, with iproute2: 2 hosts of 4 ranks
python scripts/bench/collectives.py messages    # 32 ranks on this host

The ranks do not import the harness, since PyTorch would take most of their time.
"""

from __future__ import annotations

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from two_hosts import bytes_sent, run_on_two_hosts

import distrt as flow
from distrt import _transport as transport
from distrt._backends import cpu_backend
from distrt._transport.connection import HANDSHAKE, link

DISTRT = [sys.executable, "-m", "distrt_launch"]
RANKS_PER_HOST, LAYERS, WIDTH = 4, 6, 512
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4
#: The least that each of two hosts must send, in multiples of the weights. A gather or a
#: reduce-scatter sends a half, and an all-reduce is one of each. ZeRO-3 gathers in forward, and in
#: backward for every layer but the first, whose input needs no gradient.
LEAST = {"data parallel": 1.0, "DDP": 1.0, "ZeRO-3": 1.5 - 0.5 / LAYERS}
GROUP_SIZES = (4, 8, 16, 32)
ELEMENTS = {"4 bytes": 1, "64 KiB": 1 << 14, "4 MiB": 1 << 20}


def new_step(mode: str) -> Callable[[], None]:
    model: Any = flow.nn.Sequential(*[flow.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)])
    x = flow.ones(2, WIDTH)
    if mode == "DDP":
        model = flow.nn.parallel.DistributedDataParallel(model)
    else:
        flow.distribute(model, everywhere := flow.placement.all("cpu"))
        x = x.to_global(everywhere, flow.sbp.split(0))
    optimizer = flow.optim.SGD(model.parameters(), lr=1e-3)
    if mode == "ZeRO-3":
        flow.nn.parallel.enable_zero(model, optimizer, stage=3)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def train(mode: str) -> None:
    step = new_step(mode)
    for _ in range(4):
        step()


def count_bytes(report: str) -> None:
    """On every rank: what the busier host sends in one step of each mode."""
    found = {}
    for mode in LEAST:
        step, readings = new_step(mode), []
        for _ in range(3):
            step()
            flow.comm.barrier()
            readings.append(bytes_sent())
            flow.comm.barrier()
        found[mode] = max(link.comm.allgather(readings[2] - readings[1]))
    if flow.env.get_rank() == 0:
        Path(report).write_text(json.dumps(found))


def planned_bytes(mode: str) -> int:
    """What `distrt plan` says that the first host sends in a step."""
    job = f"plan --json --device cpu -n {2 * RANKS_PER_HOST} --gpus-per-node {RANKS_PER_HOST}"
    output = subprocess.check_output([*DISTRT, *job.split(), __file__, "train", mode])
    return sum(
        row["between_nodes_bytes"] * sum(rank < RANKS_PER_HOST for rank in group["ranks"])
        for group in json.loads(output)["groups"]
        for row in group["transfers"]
    )


def count_messages(report: str) -> None:
    """On every rank: the most messages that a rank sends in an all-reduce, the check included."""
    comm, descriptor = link.comm, transport.CollectiveDescriptor("a measurement")
    everyone = transport.world_group()
    found: dict[str, list[int]] = {name: [] for name in ELEMENTS}
    for size in GROUP_SIZES:
        group = transport.group(tuple(range(size)))
        for name, count in ELEMENTS.items():
            array, before = np.ones(count, np.float32), sum(link.sent[HANDSHAKE])
            link.comm = spy = mock.Mock(wraps=comm)
            if group.index >= 0:
                total = transport.current.all_reduce(group, descriptor, 0, cpu_backend, array)
                assert (total == size).all()
            link.comm = comm
            sent = spy.Isend.call_count + sum(link.sent[HANDSHAKE]) - before
            found[name].append(max(transport.current.gather_objects(everyone, descriptor, sent)))
    if flow.env.get_rank() == 0:
        Path(report).write_text(json.dumps(found))


def check_bytes(report: Path) -> bool:
    if run_on_two_hosts(RANKS_PER_HOST, __file__, "count_bytes", str(report)):
        return False
    planned = {mode: planned_bytes(mode) for mode in LEAST}
    # This starts MPI, so it comes after the jobs.
    from harness import Targets

    targets = Targets()
    for mode, sent in json.loads(report.read_text()).items():
        ratios = sent / planned[mode], sent / (LEAST[mode] * WEIGHT_BYTES)
        figure = f"{sent / 2**20:.2f} MiB: {ratios[0]:.3f}x the plan, {ratios[1]:.3f}x the least"
        targets.check(mode, figure, "within 1.2x", all(1 / 1.2 <= r <= 1.2 for r in ratios))
    return targets.all_met


def check_messages(report: Path) -> bool:
    job = [*DISTRT, "run", "-n", str(GROUP_SIZES[-1]), __file__, "count_messages", str(report)]
    subprocess.run(job, check=True, timeout=900)
    from harness import Targets

    targets = Targets()
    for name, counts in json.loads(report.read_text()).items():
        is_large = name == "4 MiB"
        bounds = [3 * n if is_large else 4 * math.log2(n) for n in GROUP_SIZES]
        figure = ", ".join(f"{c} on {n} ranks" for c, n in zip(counts, GROUP_SIZES, strict=True))
        is_met = all(count <= bound for count, bound in zip(counts, bounds, strict=True))
        targets.check(name, figure, "3 n" if is_large else "4 log2 n", is_met)
    return targets.all_met


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["train" | "count_bytes" | "count_messages" as part, argument]:
            globals()[part](argument)
        case ["bytes" | "messages" as part]:
            with tempfile.TemporaryDirectory() as folder:
                check = check_bytes if part == "bytes" else check_messages
                sys.exit(0 if check(Path(folder, "report.json")) else 1)
        case _:
            sys.exit(__doc__)
