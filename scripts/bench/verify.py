"""Whether `distrt verify` finds planted bugs and raises no false alarm, and how long it takes.

python scripts/bench/verify.py [bugs] [correct] [demo] [--ranks 2 3 4]
"""

from __future__ import annotations

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import Targets

ROOT = Path(__file__).resolve().parents[2]
DEMO = str(ROOT / "scripts" / "examples" / "demo.py")
PROGRAMS = runpy.run_path(str(ROOT / "tests" / "verification" / "programs.py"))
MODES = {"data": 2, "tensor": 2, "both": 4, "zero": 2, "sequence": 2, "pipeline": 2, "auto": 2}
STEPS, MOST_TIME = 3, 5


def distrt(command: str, ranks: int, *program: str) -> tuple[int, str, float]:
    """The exit status, the standard output and the seconds."""
    words = [sys.executable, "-m", "distrt_launch", command, "-n", str(ranks), *program]
    start = time.perf_counter()
    job = subprocess.run(words, capture_output=True, text=True, timeout=1800)
    return job.returncode, job.stdout, time.perf_counter() - start


def agrees(status: int, output: str) -> bool:
    return status == 0 and "agree within rounding in all" in output


def check_programs(targets: Targets, kind: str, ranks: int) -> None:
    programs, right = PROGRAMS[kind.upper()], 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.py")
        for name, body in programs.items():
            source = PROGRAMS["script"](body)
            path.write_text(source)
            status, output, _ = distrt("verify", ranks, str(path))
            if kind == "bugs":
                place = f"first at\n{path}:{PROGRAMS['line_of_bug'](source)}:"
                is_right = status == 1 and place in output
            else:
                is_right = agrees(status, output)
            right += is_right
            if not is_right:
                print(f"{name}: status {status}\n{output}", flush=True)
    figure = f"{right} of {len(programs)} {'found at their lines' if kind == 'bugs' else 'pass'}"
    targets.check(f"{kind}, {ranks} ranks", figure, "all", right == len(programs))


def check_demo(targets: Targets) -> None:
    for mode, ranks in MODES.items():
        for how in ([], ["--eager"]):
            program = [DEMO, "--parallel", mode, "--steps", str(STEPS), *how]
            # With a step to spare, verify also runs the sampling of text, as the plain runs do.
            to_the_end = ["--steps", str(STEPS + 1), *program]
            distrt("verify", ranks, *to_the_end)  # compiles the kernels
            plain = sum(distrt("run", count, *program)[2] for count in (1, ranks))
            status, output, seconds = distrt("verify", ranks, *to_the_end)
            verdict = "agrees" if agrees(status, output) else f"status {status}, not all agree"
            targets.check(
                f"demo, {mode}, {'eager' if how else 'graph'}",
                f"{verdict}; {seconds:.1f} s, {seconds / plain:.2f}x the two plain runs",
                f"at most {MOST_TIME}",
                status == 0 and seconds <= MOST_TIME * plain,
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["bugs", "correct", "demo"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    options, targets = parser.parse_args(), Targets()
    for part in options.parts:
        if part == "demo":
            check_demo(targets)
        else:
            for ranks in options.ranks:
                check_programs(targets, part, ranks)
    return not targets.all_met


if __name__ == "__main__":
    sys.exit(main())
