"""The strategies of `flow.auto.search` against layouts written by hand, as `distrt plan` sees both.

python scripts/bench/search.py [--size small] [-n 8 64] [--models gpt mlp]

The memory is loose (twice the largest peak by hand), middling (halfway between the smallest peak
and that of the fastest layout), or tight (the smallest peak by hand).
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from layout_models import WORKLOADS, Layout
from planning import resident_gib

JOB = Path(__file__).with_name("search_job.py")
SECONDS, GIB = 60, 2


class Plan(NamedTuple):
    seconds: float
    peak: int
    #: What the job printed, and the most memory that it took with all its forks.
    output: str
    resident_gib: float


def plan(ranks: int, *arguments: object) -> Plan:
    command = [
        sys.executable,
        "-m",
        "distrt_launch",
        "plan",
        "-n",
        ranks,
        "--json",
        JOB,
        *arguments,
    ]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process, resident = psutil.Popen(list(map(str, command)), stdout=out, stderr=err), 0.0
        while process.poll() is None:
            resident = max(resident, resident_gib(process))
            time.sleep(0.1)
        out.seek(0), err.seek(0)
        with contextlib.suppress(json.JSONDecodeError):
            found = json.load(out)
            return Plan(found["estimated_step_seconds"], found["peak_bytes"], err.read(), resident)
        return Plan(float("inf"), sys.maxsize, err.read(), resident)


def by_hand(name: str, size: str, ranks: int) -> dict[Layout, Plan]:
    choices = itertools.product((None, 2, 4, 8), (0, 3), (False, True))
    layouts = [Layout(*choice) for choice in choices]

    def planned(layout: Layout) -> Plan:
        found = plan(ranks, name, size, "--layout", *(int(each or 0) for each in layout))
        assert found.peak < sys.maxsize, found.output
        return found

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(layouts, pool.map(planned, layouts), strict=True))


def compare(name: str, size: str, ranks: int, verbose: bool) -> bool:
    hand, all_met = by_hand(name, size, ranks), True
    peaks = [each.peak for each in hand.values()]
    middling = (min(peaks) + min(hand.values()).peak) // 2
    for label, memory in ("loose", 2 * max(peaks)), ("middling", middling), ("tight", min(peaks)):
        fitting = [layout for layout in hand if hand[layout].peak <= memory]
        best = min(fitting, key=hand.__getitem__)
        ours = plan(ranks, name, size, "--search", memory)
        took = float(found[1]) if (found := re.search(r"took (\S+) s", ours.output)) else SECONDS
        ratio = ours.seconds / hand[best].seconds
        is_met = ratio <= 1 + 1e-9 and ours.peak <= memory
        is_met &= took < SECONDS and ours.resident_gib < GIB
        print(
            f"{name:8} {ranks:4} ranks, {label:9} {ratio:.4f} of the time of {best!s:33} in "
            f"{ours.peak / memory:.3f} of the memory; searched for {took:4.1f} s in "
            f"{ours.resident_gib:.2f} GiB: {'met' if is_met else 'MISSED'}",
            flush=True,
        )
        if verbose or not is_met:
            print(ours.output)
        all_met &= is_met
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", nargs="+", type=int, default=[8, 64, 512])
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--size", choices=["small", "7b"], default="7b")
    parser.add_argument("--verbose", action="store_true", help="print every strategy")
    options = parser.parse_args()
    cases = itertools.product(options.models, options.ranks)
    met = [compare(name, options.size, ranks, options.verbose) for name, ranks in cases]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
