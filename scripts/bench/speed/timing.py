"""The job that times rows on CPUs. It reads its request as JSON, and prints JSON for each row."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import math
import statistics
import sys
from typing import Any

import torch
from harness import COMM, WORLD, peer_ranks, say, take_turns, use_threads

import distrt as flow
from speed import ours, peers, work
from speed.work import Case, Step

#: How long OpenBLAS's and OpenMP's idle threads may spin.
_REST_SECONDS = 0.1


def _contenders(case: Case, device: str) -> dict[str, Step]:
    modes = [work.EAGER, work.GRAPH]
    if case.row == "autocast":
        modes += [mode + work.AUTOCAST for mode in modes]
    steps = {mode: ours.step(case, mode, device) for mode in modes}
    if case.row != "autocast":
        for mode in case.peers:
            steps[mode] = peers.step(case, mode, device, ours.weights(case))
    return steps


def _agreed_losses(case: Case, losses: dict[str, list[float]], step: int) -> dict[str, float]:
    """Each contender's loss at that step, averaged over the ranks. Exits if they differ."""
    found = {name: statistics.fmean(COMM.allgather(each[step])) for name, each in losses.items()}
    # Rounding moves some ReLUs to their other side, and the first update magnifies that.
    tolerance = 1e-2 if step else 5e-4
    if case.dropout or case.row == "autocast":
        tolerance = 5e-2  # for other masks, or fewer digits
    if not all(math.isclose(each, found[work.EAGER], rel_tol=tolerance) for each in found.values()):
        sys.exit(f"{case}: the losses of step {step + 1} differ: {found}")
    return found


def measure(case: Case, device: str, rounds: int, seconds: float) -> dict[str, Any]:
    use_threads(case.threads)
    steps = _contenders(case, device)
    losses: dict[str, list[float]] = {name: [] for name in steps}

    def run(name: str) -> None:
        losses[name].append(steps[name]().item())

    contenders = {name: functools.partial(run, name) for name in steps}
    take_turns(contenders, rounds=1, seconds=0, rest=0)
    first = _agreed_losses(case, losses, 0)
    gc.collect()
    times = take_turns(contenders, rounds, seconds, _REST_SECONDS if case.threads > 1 else 0)
    if (counts := (flow.get_num_threads(), torch.get_num_threads())) != (case.threads,) * 2:
        sys.exit(f"{case}: distrt and PyTorch ended up with {counts} threads.")
    return {"seconds": times, "losses": [first, _agreed_losses(case, losses, 1)]}


def main(device: str, rounds: int, seconds: float, cases: list[dict[str, Any]]) -> None:
    with peer_ranks("gloo") if WORLD > 1 else contextlib.nullcontext():
        for case in cases:
            say(json.dumps(measure(Case(**case), device, rounds, seconds)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
