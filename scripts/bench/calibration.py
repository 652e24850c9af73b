"""Planned step times against real ones, on CPU ranks whose speeds `distrt doctor` has measured.

The layouts are those written by hand, and then the one that `flow.auto.search` chooses.

python scripts/bench/calibration.py [-n 2] [--models gpt mlp]
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from layout_models import WORKLOADS, Layout, training_step

import distrt as flow

TOLERANCE = 0.3
#: Real times that are closer than this count as a tie, when the orders are compared.
TIE = 0.1
ROUNDS = 7


def layouts(ranks: int) -> list[Layout]:
    plain = [*(Layout(zero_stage=stage) for stage in range(4)), Layout(tensor_ranks=ranks)]
    return [*plain, *(layout._replace(recompute=True) for layout in plain)]


def run_as_rank(name: str, only: int | None) -> None:
    """Print each layout's real seconds, or step in one of them for the planner."""
    workload, steps = WORKLOADS[name], {}
    sizes, every = workload.sizes["small"], layouts(flow.env.get_world_size())
    for layout in every if only is None else [every[only]]:
        flow.manual_seed(0)
        model, batch = workload.model(sizes), workload.batch(sizes)
        steps[str(layout)] = training_step(workload, model, batch, layout)
        for _ in range(3):
            steps[str(layout)]()
    if only is None:
        # The harness starts MPI, which a plan does without.
        from harness import say, take_turns

        model, ranks = workload.model(sizes), flow.placement.all("cpu")
        strategy = flow.auto.search(model, workload.loss_fn, batch, ranks)
        steps["searched"] = training_step(workload, model, batch, strategy)
        for _ in range(3):
            steps["searched"]()
        times = take_turns(steps, ROUNDS, seconds=0, rest=0)
        say(json.dumps([*map(statistics.median, times.values()), strategy.step_seconds]))


def distrt(*words: object) -> str:
    command = [sys.executable, "-m", "distrt_launch", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def show(name: str, layout: object, real: float, planned: float) -> None:
    print(
        f"{name:8} {layout!s:26} real {real * 1e3:4.0f} ms, planned {planned * 1e3:4.0f} ms "
        f"{planned / real - 1:+5.0%}"
    )


def compare(name: str, ranks: int, devices: Path) -> bool:
    # A shared machine's speed drifts, so each model gets a measurement of its own.
    distrt("doctor", "--devices", devices, "-n", ranks, "--cpu")
    os.environ["DISTRT_DEVICES"] = str(devices)
    *real, chosen, promised = json.loads(distrt("run", "-n", ranks, __file__, "--rank-of", name))
    planned = []
    for number, (layout, seconds) in enumerate(zip(layouts(ranks), real, strict=True)):
        script = __file__, "--rank-of", name, "--only", number
        plan = json.loads(distrt("plan", "-n", ranks, "--json", *script))
        planned.append(plan["estimated_step_seconds"])
        show(name, layout, seconds, planned[-1])
    show(name, "searched", chosen, promised)
    errors = zip([*planned, promised], [*real, chosen], strict=True)
    error = max(abs(ours / seconds - 1) for ours, seconds in errors)
    pairs = itertools.permutations(range(len(real)), 2)
    in_order = [planned[a] < planned[b] for a, b in pairs if real[a] * (1 + TIE) < real[b]]
    loss = chosen / min(real) - 1
    is_met = error <= TOLERANCE and loss <= TIE
    print(
        f"{name:8} largest error {error:.0%} (at most {TOLERANCE:.0%}); the search's step takes "
        f"{loss:+.0%} against the best by hand (at most {TIE:.0%}); {sum(in_order)} of "
        f"{len(in_order)} pairs in order: {'met' if is_met else 'MISSED'}\n",
        flush=True,
    )
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", type=int, default=2)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--only", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        run_as_rank(options.rank_of, options.only)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(name, options.ranks, Path(folder, "cpu.toml")) for name in options.models]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
