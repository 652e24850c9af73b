"""What a change of sbp costs, against PyTorch's DTensor on gloo and against bare mpi4py.

distrt run -n 2 scripts/bench/redistribution.py
"""

from __future__ import annotations

import functools
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import COMM, RANK, WORLD, Targets, peers_on_one_thread, race
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import distrt as flow

SBPS = {
    "B": (flow.sbp.broadcast, Replicate()),
    "P": (flow.sbp.partial_sum, Partial()),
    "S0": (flow.sbp.split(0), Shard(0)),
    "S1": (flow.sbp.split(1), Shard(1)),
}
#: The side of a square float32 tensor, and how much faster than DTensor it should move.
SIZES = {"4 KiB": (32, 10), "1 MiB": (512, 4), "16 MiB": (2048, 1.5)}


def bare_mpi(source: str, target: str, local: Any, side: int) -> dict[str, Callable[[], Any]]:
    """MPI's own collective, blocking and not, into buffers that are reused."""
    part = side // WORLD
    name, shape = {
        ("S0", "B"): ("Allgather", (side, side)),
        ("P", "B"): ("Allreduce", (side, side)),
        ("P", "S0"): ("Reduce_scatter_block", (part, side)),
        ("S0", "S1"): ("Alltoall", (side, part)),
    }[source, target]
    out = np.empty(shape, np.float32)
    packed = np.empty((WORLD, part, part), np.float32)

    def run(collective: Callable[[Any, Any], Any]) -> Any:
        if name == "Alltoall":
            packed[...] = local.reshape(part, WORLD, part).transpose(1, 0, 2)
        request = collective(packed if name == "Alltoall" else local, out)
        if request is not None:
            request.Wait()
        return out

    return {
        call: functools.partial(run, getattr(COMM, call)) for call in (name, f"I{name.lower()}")
    }


def time_move(targets: Targets, mesh: Any, source: str, target: str, size: str) -> None:
    side, speedup = SIZES[size]
    shape = (side // WORLD if source == "S0" else side, side)
    local = np.random.default_rng(RANK).standard_normal(shape, np.float32)
    x = flow.tensor(local).to_global(flow.placement.all("cpu"), SBPS[source][0])
    dtensor = DTensor.from_local(torch.tensor(local), mesh, [SBPS[source][1]])
    bare = bare_mpi(source, target, local, side)
    contenders: dict[str, Callable[[], Any]] = {
        "distrt": functools.partial(x.to_global, sbp=SBPS[target][0]),
        "DTensor": functools.partial(dtensor.redistribute, mesh, [SBPS[target][1]]),
    }
    expected = contenders["distrt"]().to_local().numpy()
    for found in (contenders["DTensor"]().to_local(), *(work() for work in bare.values())):
        np.testing.assert_allclose(found, expected, atol=1e-5)

    times = race(contenders | bare)
    work = f"{source} to {target}, {size}"
    targets.speedup(work, times["distrt"], "DTensor", times["DTensor"], speedup)
    if size != "4 KiB":
        targets.overhead(work, times["distrt"], "mpi4py", min(times[name] for name in bare), 1.3)


def measure_memory(targets: Targets) -> None:
    """The peak of NumPy's allocations, the source shard included."""
    tracemalloc.start()
    x = flow.ones(8192, 8192, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))
    x.to_global(sbp=flow.sbp.split(1))
    peak = max(COMM.allgather(tracemalloc.get_traced_memory()[1]))
    tracemalloc.stop()
    shards = peak / (x.numel() * x.element_size() / WORLD)
    targets.check("S0 to S1, 256 MiB", f"peak of {shards:.2f} shards", "at most 3.5", shards <= 3.5)


def main() -> bool:
    targets, mesh = Targets(), init_device_mesh("cpu", (WORLD,))
    for source, target in [("S0", "B"), ("P", "B"), ("P", "S0"), ("S0", "S1")]:
        for size in SIZES:
            time_move(targets, mesh, source, target, size)
    measure_memory(targets)
    return targets.all_met


if __name__ == "__main__":
    with peers_on_one_thread():
        all_met = main()
    sys.exit(0 if all_met else 1)
