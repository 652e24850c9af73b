"""The job that times rows on GPUs. It reads its request as JSON, and prints JSON for each row."""

from __future__ import annotations

import contextlib
import functools
import gc
import json
import math
import statistics
import sys
import time
import traceback
from typing import Any

import torch
from harness import COMM, WORLD, peer_ranks, say, take_turns

import distrt as flow
from speed import ours, peers, work
from speed.work import Case, Step

#: Within a turn the host runs ahead of the GPU, as it does in training.
_STEPS_PER_TURN = 10 if WORLD == 1 else 4
#: How far the first two losses may be from PyTorch's, as a share of its first. TF32 and bfloat16
#: round much more than float32, and a deep network that is not trained yet magnifies that.
_LOSS_TOLERANCES = (0.05, 0.15)


def _modes(case: Case, is_quick: bool) -> list[str]:
    modes = [work.EAGER, work.GRAPH, *case.peers]
    if case.parallel is None:
        modes += [work.CUDA_GRAPH, work.COMPILED_CUDA_GRAPH]
    # The targets of ResNet-50 are against eager PyTorch, and compiling it takes a minute a row.
    is_skipped = is_quick and case.model not in work.DECODERS
    return [mode for mode in modes if not (is_skipped and work.COMPILED in mode)]


def _wait() -> None:
    flow.cuda.synchronize()
    torch.cuda.synchronize()


def _warmed_up(case: Case, mode: str, device: str) -> tuple[Step, list[float]]:
    """A contender, and its losses so far, averaged over the ranks."""
    if mode in (work.EAGER, work.GRAPH):
        step = ours.step(case, mode, device)
    else:
        step = peers.step(case, mode, device, ours.weights(case))
    losses = [step().item() for _ in range(work.GPU_WARM_UP_STEPS)]
    _wait()
    return step, [statistics.fmean(COMM.allgather(loss)) for loss in losses]


def _turn(step: Step) -> None:
    """The GPU is idle before and after."""
    for _ in range(_STEPS_PER_TURN):
        step()
    _wait()


def _disagreements(losses: dict[str, list[float]]) -> list[str]:
    theirs = losses.get(work.PYTORCH) or [math.nan] * 2
    problems = []
    for mode, found in losses.items():
        pairs = zip(found, theirs, _LOSS_TOLERANCES, strict=False)
        is_far = any(abs(one - other) > share * theirs[0] for one, other, share in pairs)
        if is_far or not all(map(math.isfinite, found)):
            problems.append(f"the losses of {mode} are {found}, and PyTorch's are {theirs}")
    return problems


def measure(case: Case, device: str, rounds: int, seconds: float, is_quick: bool) -> dict[str, Any]:
    turns, losses, problems = {}, {}, []
    for mode in _modes(case, is_quick):
        try:
            step, losses[mode] = _warmed_up(case, mode, device)
        except Exception as error:
            if WORLD > 1:
                raise  # The ranks are out of step now.
            traceback.print_exc()
            problems.append(f"{mode} failed: {error!r}")
        else:
            turns[mode] = functools.partial(_turn, step)
    gc.collect()
    times = take_turns(turns, rounds, seconds, rest=0)
    return {
        "seconds": {mode: [t / _STEPS_PER_TURN for t in each] for mode, each in times.items()},
        "losses": losses,
        "problems": problems + _disagreements(losses),
    }


def main(
    device: str, rounds: int, seconds: float, budget: float, cases: list[dict[str, Any]]
) -> None:
    end = time.monotonic() + budget
    torch.cuda.set_device(flow.cuda.current_device())
    # NCCL refuses two ranks on one GPU.
    shares_gpu = torch.cuda.device_count() < WORLD
    with peer_ranks("gloo" if shares_gpu else "nccl") if WORLD > 1 else contextlib.nullcontext():
        for case in cases:
            start = time.monotonic()
            measured = measure(Case(**case), device, rounds, seconds, math.isfinite(budget))
            say(json.dumps(measured | {"shares_gpu": shares_gpu}))
            gc.collect()
            flow.cuda.empty_cache()
            torch.cuda.empty_cache()
            # The next row would take about as long, less what was compiled for this one.
            now = time.monotonic()
            if COMM.bcast(now + (now - start) / 2 > end):
                break


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
