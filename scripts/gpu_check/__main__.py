"""Checks the CUDA back end on this machine's GPU, offline and in under eight minutes.

The most basic checks come first, and a failure stops nothing. If a training check fails, it runs
again with each tuned path off. The exit status is 0 only if every stage has passed on a GPU, which
for the speed table means that it meets every target.

For a machine without a network, run `scripts/gpu-check.sh --download` on another one, and take
the folder of wheels along. Those that are not installed are unpacked into a temporary folder.
"""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import installation, stages
from gpu_check.installation import ROOT
from gpu_check.runner import PASSED, Report, Runner, Stage

#: The shares of the time by which the checks, and then the search for a faulty path, must end.
_CHECKS_END, _SEARCH_ENDS = 0.6, 0.8


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check.sh",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, wheels = parser.add_argument, ROOT / "build" / "wheels"
    report = ROOT / "build" / "gpu-report.md"
    add("report", nargs="?", type=Path, default=report, help="default: build/gpu-report.md")
    add("--only", nargs="+", metavar="TEXT", help="run the stages whose names hold one of these")
    add("--list", action="store_true", help="print the stages' names")
    add("--seconds", type=float, default=465, help="the time for everything (default: 465)")
    add("--wheels", type=Path, default=wheels, metavar="DIR", help="default: build/wheels")
    add("--download", action="store_true", help="only download the wheels, with pip")
    add("--for-python", default="3.12", metavar="X.Y", help="the wheels' Python (default: 3.12)")
    add("--for-machine", default="x86_64", metavar="CPU", help="the wheels' CPU (default: x86_64)")
    add("--stand-ins", action="store_true", help="run without a GPU, on the tests' stand-ins")
    options = parser.parse_args()
    if not (options.download or options.wheels == wheels or options.wheels.is_dir()):
        parser.error(f"--wheels: there is no folder {options.wheels}")
    return options


def find_faulty_path(runner: Runner, failed: Stage, deadline: float, cores: int) -> str:
    reruns = stages.with_each_switch_off(failed, os.environ.get("DISTRT_CUDA_OFF", ""))
    runner.report.stages += reruns.values()
    runner.run(list(reruns.values()), deadline, cores)
    cures = [path for path, rerun in reruns.items() if rerun.verdict == PASSED]
    if not cures:
        return f"`{failed.name}` passed with none of the switches off."
    return f"`{failed.name}` passes with DISTRT_CUDA_OFF set to any one of: {', '.join(cures)}."


def check(options: argparse.Namespace, scratch: Path) -> bool:
    start, cores = time.monotonic(), len(os.sched_getaffinity(0))
    end = start + options.seconds
    path = options.report.resolve()
    first, last = stages.probe("environment"), stages.probe("launch_overhead")
    checks, speed = stages.checks(), stages.speed_table()
    every = [first, *checks, last, speed]
    chosen = [s for s in every if any(text in s.name for text in options.only or [""])]
    if options.list or not chosen:
        print("\n".join(stage.name for stage in every))
        return options.list

    path.parent.mkdir(parents=True, exist_ok=True)
    report = Report(path, list(chosen))
    environment, unpacked = installation.prepare(scratch, options.wheels)
    report.notes.append(f"Python {platform.python_version()} on {cores} cores.")
    report.notes.append(f"Wheels unpacked: {', '.join(unpacked) or 'none'}.")
    if options.stand_ins:
        environment |= {"DISTRT_TEST_NVIDIA": "1", "CUDA_VISIBLE_DEVICES": ""}
        report.notes.insert(
            0, "**STAND-INS: no GPU ran any of this, and no time here is a GPU's.**"
        )
    environment["GPU_CHECK_STAND_INS"] = "1" if options.stand_ins else ""
    runner = Runner(report, environment, ROOT)

    runner.run([first] * (first in chosen), end)
    checks_end = start + options.seconds * _CHECKS_END if speed in chosen else end
    runner.run([stage for stage in checks if stage in chosen], checks_end, cores)
    if failed := [s for s in chosen if s.trains and s.verdict.startswith("FAILED")]:
        search_end = start + options.seconds * _SEARCH_ENDS if speed in chosen else end
        report.notes.append(find_faulty_path(runner, failed[0], search_end, cores))
    runner.run([last] * (last in chosen), end)
    if speed in chosen:
        # Its last row may begin shortly before its budget ends.
        speed.command = [*speed.command, "--budget", f"{max(end - time.monotonic() - 25, 1):.0f}"]
        runner.run([speed], end)

    red = [stage.name for stage in report.stages if stage.counts and stage.verdict != PASSED]
    report.title = f"RED, {len(red)} of {len(chosen)} stages did not pass" if red else "green"
    if options.stand_ins:
        report.title = f"a dry run on stand-ins, {len(red)} of {len(chosen)} stages did not pass"
    report.title += " (chosen stages only)" * (len(chosen) < len(every))
    report.notes.append(f"It took {time.monotonic() - start:.0f} s.")
    report.write()
    print(f"\nGPU check: {report.title}. The report is {path}")
    return not (red or options.stand_ins)


def main() -> int:
    options = parse()
    if options.download:
        return installation.download(options.wheels, options.for_python, options.for_machine)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return 0 if check(options, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
