"""Planned step times against real ones, on CPU ranks whose speeds `distrt doctor` has measured.

python scripts/bench/calibration.py [-n 2] [--models gpt mlp]
"""

from __future__ import annotations

import argparse
import itertools
import json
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

        times = take_turns(steps, ROUNDS, seconds=0, rest=0)
        say(json.dumps([statistics.median(each) for each in times.values()]))


def distrt(*words: object) -> str:
    command = [sys.executable, "-m", "distrt_launch", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def compare(name: str, ranks: int, devices: Path) -> bool:
    # A shared machine's speed drifts, so each model gets a measurement of its own.
    distrt("doctor", "--devices", devices, "-n", ranks, "--cpu")
    real = json.loads(distrt("run", "-n", ranks, __file__, "--rank-of", name))
    planned = []
    for number, (layout, seconds) in enumerate(zip(layouts(ranks), real, strict=True)):
        script = __file__, "--rank-of", name, "--only", number
        plan = json.loads(distrt("plan", "-n", ranks, "--devices", devices, "--json", *script))
        planned.append(plan["estimated_step_seconds"])
        print(
            f"{name:8} {layout!s:26} real {seconds * 1e3:4.0f} ms, planned "
            f"{planned[-1] * 1e3:4.0f} ms {planned[-1] / seconds - 1:+5.0%}"
        )
    error = max(abs(ours / seconds - 1) for ours, seconds in zip(planned, real, strict=True))
    pairs = itertools.permutations(range(len(real)), 2)
    in_order = [planned[a] < planned[b] for a, b in pairs if real[a] * (1 + TIE) < real[b]]
    loss = real[planned.index(min(planned))] / min(real) - 1
    is_met = error <= TOLERANCE and loss <= TIE
    print(
        f"{name:8} largest error {error:.0%} (at most {TOLERANCE:.0%}); the best plan is "
        f"{loss:.0%} slower than the best step (at most {TIE:.0%}); {sum(in_order)} of "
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
