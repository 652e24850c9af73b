"""The speed report: training steps of distrt, eager and as a Graph, against PyTorch's.

    python scripts/bench/speed_stats.py [--rows resnet ddp] [--batches 4 1] [--json FILE]

A step is forward in train mode, the loss, backward and SGD with momentum, in float32. All
contenders start from the same weights and batch, on the same number of threads. After a first step,
whose losses must agree, they take turns, and their second losses must agree too. A time is the
median of the turns. The exit status is 1 if a target is missed, and 2 if a job fails.

Both libraries are timed in one process. Importing distrt makes glibc's malloc keep freed memory,
which spares PyTorch page faults as well. For peak memory each side has a process to itself.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent
#: The demo has the GPT's sizes, and the tests have PyTorch's models.
_SEARCHED = [str(path) for path in (_HERE, _HERE.parent / "examples", _HERE.parents[1])]
sys.path += _SEARCHED

from speed import report, work  # noqa: E402
from speed.work import Case  # noqa: E402

_TIMED_IMPORT = """
import sys, time
sys.dont_write_bytecode = False
start = time.perf_counter()
import distrt
print(time.perf_counter() - start)
"""
_DESCRIBE = """
import json, torch, harness, distrt
has_gpu = torch.cuda.is_available() and distrt.cuda.is_available()
gpu = torch.cuda.get_device_name() if has_gpu else None
print(json.dumps({"host": harness.describe_machine(), "gpu": gpu}))
"""


class JobError(Exception):
    pass


def run(arguments: Sequence[str], limit: float, ranks: int = 1) -> Iterator[Any]:
    """The lines of JSON that Python prints. It is ended if one takes more than `limit` seconds."""
    command = [sys.executable, *arguments]
    if ranks > 1:
        command[1:1] = ["-m", "distrt_launch", "run", "-n", str(ranks)]
    path = os.pathsep.join(filter(None, [*_SEARCHED, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as job:
        assert job.stdout is not None
        while True:
            timer = threading.Timer(limit, job.terminate)
            timer.start()
            try:
                line = job.stdout.readline()
            finally:
                is_late = timer.finished.is_set()
                timer.cancel()
            if is_late:
                raise JobError(f"a row took more than {limit:g} s. Raise --time-limit.")
            if not line:
                break
            if line.startswith("{") or line[0].isdigit():
                yield json.loads(line)
    if job.returncode:
        raise JobError(f"a job ended with status {job.returncode}.")


def timed_cases(options: argparse.Namespace) -> list[Case]:
    batches, demo = options.batches, work.DEMO
    cases = [Case("resnet", "ResNet-50", b, n) for n in options.threads for b in batches]
    cases += [
        Case("autocast", "ResNet-50", sorted(batches)[(len(batches) - 1) // 2]),
        Case("autocast", "GPT", demo.batch_size, dropout=demo.dropout),
    ]
    cases += [Case("ddp", "ResNet-50", batch, parallel="data") for batch in batches]
    # With dropout the two sides' masks differ, so the rows without it give the sharper check.
    for row, parallel in (("gpt", "data"), ("tensor", "tensor")):
        cases += [Case(row, "GPT", demo.batch_size, 1, parallel, p) for p in (demo.dropout, 0.0)]
    return [case for case in cases if case.row in options.rows]


def measure(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    limit = options.time_limit
    for ranks, group in itertools.groupby(timed_cases(options), lambda case: case.ranks):
        cases = list(group)
        request = {key: vars(options)[key] for key in ("device", "rounds", "seconds")}
        request["cases"] = list(map(asdict, cases))
        lines = run([str(_HERE / "speed" / "timing.py"), json.dumps(request)], limit, ranks)
        for case, measured in zip(cases, lines, strict=True):
            yield report.timed(case, measured)

    smaller = None
    for batch in sorted(set(options.memory_batches)) if "memory" in options.rows else ():
        case, peaks = Case("memory", "ResNet-50", batch, max(options.threads)), {}
        for mode in (work.EAGER, work.GRAPH, work.PYTORCH):
            request = {"case": asdict(case), "mode": mode, "device": options.device}
            (peaks[mode],) = run(["-m", "speed.memory", json.dumps(request)], limit)
        yield (smaller := report.memory(case, peaks, smaller))

    if "import" in options.rows:
        yield report.imported(import_seconds(limit))


def import_seconds(limit: float) -> list[float]:
    """With bytecode, as an installed package has it. The first process writes it."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-X", f"pycache_prefix={folder}", "-c", _TIMED_IMPORT]
        return [seconds for _ in range(6) for seconds in run(arguments, limit)][1:]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(flag: str, default: Any, text: str, **more: Any) -> None:
        parser.add_argument(flag, default=default, help=f"{text} (default: %(default)s)", **more)

    counts: dict[str, Any] = {"nargs": "+", "type": positive, "metavar": "N"}
    rows = list(report.TITLES)
    add("--rows", rows, "what to measure", nargs="+", choices=rows, metavar="ROW")
    add("--device", "cpu", "where both sides compute", choices=["cpu", "cuda"])
    add("--batches", [16, 8, 4, 2, 1], "ResNet-50's batch sizes", **counts)
    add("--memory-batches", [2, 16], "those for peak memory", **counts)
    add("--threads", [1, 2], "for one process; a GPU takes only the last", **counts)
    add("--rounds", 3, "the fewest timed steps per contender", type=positive, metavar="N")
    add("--seconds", 6.0, "more rounds follow until a row has had this long", type=float)
    add("--time-limit", 600.0, "seconds after which a row is given up", type=float)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.device == "cuda":
        options.threads = options.threads[-1:]
    return options


def main(options: argparse.Namespace) -> bool:
    """Whether all targets are met."""
    (machine,) = run(["-c", _DESCRIBE], options.time_limit)
    if options.device == "cuda" and machine["gpu"] is None:
        raise JobError("--device cuda needs a GPU that both distrt and PyTorch can use.")
    machine["python"] = sys.version.split()[0]
    machine |= {name: metadata.version(name) for name in ("distrt", "numba")}
    print("; ".join(f"{key} {value}" for key, value in machine.items() if value), flush=True)

    results: list[dict[str, Any]] = []
    for result in measure(options):
        if not results or results[-1]["row"] != result["row"]:
            print(f"\n{report.TITLES[result['row']]}")
        print(report.text(result), flush=True)
        results.append(result)
        if options.json:
            whole = {"machine": machine, "device": options.device, "results": results}
            options.json.write_text(json.dumps(whole, indent=1) + "\n")
    return all(figure["met"] for result in results for figure in result["figures"].values())


if __name__ == "__main__":
    try:
        sys.exit(0 if main(parse()) else 1)
    except JobError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
