"""Saving and loading a checkpoint, beside torch.distributed.checkpoint.

    distrt run -n 2 scripts/bench/checkpoint.py [--mib 1024] [--folder DIR]

Both sides sync their files to the disk and overwrite their last save. Loads come from the page
cache. Only distrt computes and verifies checksums. A background save is compared with a plain one.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from harness import COMM, Targets, peers_on_one_thread, race
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import distrt as flow

#: 16 MiB of float32.
SHAPE = (2048, 2048)


def compare(folder: Path, count: int, rounds: int, targets: Targets) -> None:
    everywhere, mesh = flow.placement.all("cpu"), init_device_mesh("cpu", (COMM.size,))
    ours = {
        f"w{number}": flow.rand(SHAPE, placement=everywhere, sbp=flow.sbp.split(0))
        for number in range(count)
    }
    theirs = {
        name: DTensor.from_local(torch.tensor(tensor.to_local().numpy()), mesh, [Shard(0)])
        for name, tensor in ours.items()
    }
    contests = {
        "save": {
            "ours": lambda: flow.checkpoint.save(folder / "ours", ours),
            "theirs": lambda: dcp.save(theirs, checkpoint_id=folder / "theirs"),
        },
        "load": {
            "ours": lambda: flow.checkpoint.load(folder / "ours", ours),
            "theirs": lambda: dcp.load(theirs, checkpoint_id=folder / "theirs"),
        },
    }
    for work, contenders in contests.items():
        seconds = race(contenders, rounds)
        label = f"{work} {16 * count} MiB"
        targets.speedup(label, seconds["ours"], "PyTorch", seconds["theirs"], at_least=1.0)
    compare_background(folder / "ours", ours, rounds, targets)


def compare_background(
    folder: Path, state: dict[str, flow.Tensor], rounds: int, targets: Targets
) -> None:
    """How long the call of `save` holds up the slowest rank, with and without waiting."""

    def held_up(wait: bool) -> float:
        COMM.Barrier()
        start = time.perf_counter()
        handle = flow.checkpoint.save(folder, state, wait=wait)
        seconds = time.perf_counter() - start
        if handle is not None:
            handle.wait()
        return max(COMM.allgather(seconds))

    times = [(held_up(False), held_up(True)) for _ in range(rounds)]
    background, plain = map(statistics.median, zip(*times, strict=True))
    targets.overhead("save in the background", background, "waiting", plain, at_most=0.333)


def main() -> int:
    parser = argparse.ArgumentParser(description="Checkpoints beside PyTorch's.")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the state")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    if SHAPE[0] % COMM.size:
        parser.error(f"the number of ranks must divide {SHAPE[0]}")
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    targets = Targets()
    with peers_on_one_thread(), tempfile.TemporaryDirectory(dir=options.folder) as folder:
        compare(Path(COMM.bcast(folder)), max(1, options.mib // 16), options.rounds, targets)
        COMM.Barrier()
    return 0 if targets.all_met else 1


if __name__ == "__main__":
    sys.exit(main())
