"""The speed report: training steps of distrt, eager and as a Graph, against PyTorch's.

    python scripts/bench/speed_stats.py [--rows resnet ddp] [--batches 4 1] [--json FILE]

A step is forward in train mode, the loss, backward and the optimizer, in float32: AdamW for GPT-2
and Llama, and SGD with momentum for the rest. PyTorch runs eagerly, with channels_last where there
are images, and compiled, always with its fused optimizer. A ratio is to the fastest of those.

All contenders start from the same weights and batch, on the same number of threads. After a first
step, whose losses must agree, they take turns, and their second losses must agree too. A time is
the median of the turns. The exit status is 1 if a target is missed, and 2 if a job fails.

Both libraries are timed in one process. Importing distrt makes glibc's malloc keep freed memory,
which spares PyTorch page faults as well. For peak memory each side has a process to itself.

The loader's rows are those of loader.py, which describes them.

With --device cuda, every row of ResNet-50 is timed in float32 and under bfloat16 autocast, GPT-2
and Llama have their real sizes, and PyTorch's steps also run as CUDA graphs. Both sides keep
PyTorch's defaults: TF32 in convolutions but not in matrix products, and no cuDNN benchmarking. A
turn is several steps, between two waits for the GPU. --quick fits that table into a few minutes:
it lists the rows that it had no time for, two ranks on one GPU get only two batch sizes, and
PyTorch compiles only GPT-2 and Llama.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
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
count = torch.cuda.device_count()
print(json.dumps({"host": harness.describe_machine(), "gpu": gpu, "gpus": count}))
"""
#: An object or a number. NCCL logs to stdout too, and its lines start with the host's name.
_JSON_LINE = re.compile(r"\{.*|[\d.e-]+")
_GPU_ROWS = ["gpt2", "llama", "resnet", "ddp", "memory"]
_GPU_DECODERS = {"gpt2": "GPT-2 124M", "llama": "Llama 134M"}
_DECODER_BATCH, _GPU_DECODER_BATCH = 4, 8
_CONTENDERS = (work.EAGER, work.GRAPH, work.PYTORCH)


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
            if _JSON_LINE.fullmatch(line.strip()):
                yield json.loads(line)
    if job.returncode:
        raise JobError(f"a job ended with status {job.returncode}.")


def timed_cases(options: argparse.Namespace) -> list[Case]:
    batches, demo = options.batches, work.DEMO
    cases = [
        Case(row, model, _DECODER_BATCH, max(options.threads))
        for row, model in (("gpt2", "GPT-2 style"), ("llama", "Llama style"))
    ]
    cases += [Case("resnet", "ResNet-50", b, n) for n in options.threads for b in batches]
    cases += [
        Case("autocast", "ResNet-50", sorted(batches)[(len(batches) - 1) // 2]),
        Case("autocast", "GPT", demo.batch_size, dropout=demo.dropout),
    ]
    cases += [Case("ddp", "ResNet-50", batch, parallel="data") for batch in batches]
    # With dropout the two sides' masks differ, so the rows without it give the sharper check.
    for row, parallel in (("gpt", "data"), ("tensor", "tensor")):
        cases += [Case(row, "GPT", demo.batch_size, 1, parallel, p) for p in (demo.dropout, 0.0)]
    return [case for case in cases if case.row in options.rows]


def timings(job: str, cases: list[Case], options: argparse.Namespace, **more: Any) -> Iterator[Any]:
    request = {key: vars(options)[key] for key in ("device", "rounds", "seconds")}
    request |= {"cases": list(map(asdict, cases)), **more}
    arguments = [str(_HERE / "speed" / job), json.dumps(request)]
    return run(arguments, options.time_limit, cases[0].ranks)


def peak(case: Case, mode: str, options: argparse.Namespace) -> Any:
    request = {"case": asdict(case), "mode": mode, "device": options.device}
    (found,) = run(["-m", "speed.memory", json.dumps(request)], options.time_limit)
    return found


def measure(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for _, group in itertools.groupby(timed_cases(options), lambda case: case.ranks):
        cases = list(group)
        for case, measured in zip(cases, timings("timing.py", cases, options), strict=True):
            yield report.timed(case, measured)

    smaller = None
    for batch in sorted(set(options.memory_batches)) if "memory" in options.rows else ():
        case = Case("memory", "ResNet-50", batch, max(options.threads))
        peaks = {mode: peak(case, mode, options) for mode in _CONTENDERS}
        yield (smaller := report.memory(case, peaks, smaller))


def gpu_cases(options: argparse.Namespace) -> list[Case]:
    precisions = ["float32", "bfloat16"]
    cases = [
        Case(*each, _GPU_DECODER_BATCH, precision="bfloat16") for each in _GPU_DECODERS.items()
    ]
    for row, parallel in (("resnet", None), ("ddp", "data")):
        # No target is claimed for ranks that share a GPU, so those rows are the first to go.
        is_cut = options.quick and parallel and options.gpus < 2
        batches = options.batches[:2] if is_cut else options.batches
        for batch, precision in itertools.product(batches, precisions):
            cases.append(Case(row, "ResNet-50", batch, parallel=parallel, precision=precision))
    # The table has autocast in every row, so that name stands for the rows of one rank.
    rows = [*options.rows, *["resnet"] * ("autocast" in options.rows)]
    small_gpts = [case for case in timed_cases(options) if case.row in ("gpt", "tensor")]
    return [case for case in cases if case.row in rows] + small_gpts


def gpu_memory(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Each process has its own pool, and nothing is timed, so they run side by side."""
    cases = [Case("memory", "ResNet-50", b, precision="float32") for b in options.memory_batches]
    for model in _GPU_DECODERS.values():
        cases.append(Case("memory", model, _GPU_DECODER_BATCH, precision="bfloat16"))

    def modes(case: Case) -> Sequence[str]:
        return (*_CONTENDERS, work.COMPILED) if case.model in work.DECODERS else _CONTENDERS

    with ThreadPoolExecutor(len(_CONTENDERS) * (2 if options.quick else 1)) as pool:
        jobs = [{m: pool.submit(peak, case, m, options) for m in modes(case)} for case in cases]
        for case, peaks in zip(cases, jobs, strict=True):
            try:
                yield report.memory(case, {m: job.result() for m, job in peaks.items()}, None)
            except JobError as error:
                yield report.unmeasured(case, str(error))


def gpu_timings(
    cases: list[Case], end: float, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """A row that crashes or hangs takes its job along, so the rows after it get a new one."""
    while cases:
        try:
            budget = end - time.monotonic()
            for measured in timings("gpu_timing.py", list(cases), options, budget=budget):
                yield report.timed_on_gpu(cases.pop(0), measured)
            break
        except JobError as error:
            if cases:
                yield report.unmeasured(cases.pop(0), f"not measured: {error}")
        if time.monotonic() > end:
            break
    yield from (report.unmeasured(case, "not measured: --budget was used up") for case in cases)


def measure_on_gpu(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Goes on after a job has failed. With a budget, each job begins no row after its share."""
    groups = [list(g) for _, g in itertools.groupby(gpu_cases(options), lambda case: case.ranks)]
    end = time.monotonic() + options.budget
    for index, cases in enumerate(groups):
        # The job of one rank has the most rows with targets.
        parts_left = len(groups) - index + ("memory" in options.rows)
        share = (end - time.monotonic()) * min(1.0, 1.5 / parts_left)
        yield from gpu_timings(cases, time.monotonic() + share, options)
    if "memory" in options.rows:
        yield from gpu_memory(options)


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
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=rows,
        metavar="ROW",
        help=f"what to measure, of {' '.join(rows)} (default: all; on a GPU {' '.join(_GPU_ROWS)})",
    )
    add("--device", "cpu", "where both sides compute", choices=["cpu", "cuda"])
    add("--batches", [16, 8, 4, 2, 1], "ResNet-50's batch sizes", **counts)
    add("--memory-batches", [2, 16], "those for peak memory", **counts)
    add("--threads", [1, 2], "for one process on CPUs", **counts)
    add("--rounds", 3, "the fewest timed steps per contender", type=positive, metavar="N")
    add("--seconds", 6.0, "more rounds follow until a row has had this long", type=float)
    add("--time-limit", 600.0, "seconds after which a row is given up", type=float)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--budget", float("inf"), "on a GPU, about how many seconds all may take", type=float)
    parser.add_argument("--quick", action="store_true", help="on a GPU, take about four minutes")
    if parser.parse_args().quick:
        # The ends of the range come first, in case the time runs out.
        parser.set_defaults(batches=[16, 1, 4, 8, 2], memory_batches=[16], seconds=0, budget=240)
        parser.set_defaults(time_limit=180)
    options = parser.parse_args()
    if options.device == "cpu" and (options.quick or options.budget < float("inf")):
        parser.error("--quick and --budget need --device cuda")
    options.rows = options.rows or (_GPU_ROWS if options.device == "cuda" else rows)
    return options


def all_results(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    yield from measure_on_gpu(options) if options.device == "cuda" else measure(options)
    if "loader" in options.rows:
        request = json.dumps({"rounds": options.rounds})
        yield from map(report.loaded, run(["-m", "speed.loading", request], options.time_limit))
    if "import" in options.rows:
        yield report.imported(import_seconds(options.time_limit))


def main(options: argparse.Namespace) -> bool:
    """Whether all targets are met."""
    (machine,) = run(["-c", _DESCRIBE], options.time_limit)
    if options.device == "cuda" and machine["gpu"] is None:
        raise JobError("--device cuda needs a GPU that both distrt and PyTorch can use.")
    options.gpus = machine["gpus"]
    machine["python"] = sys.version.split()[0]
    machine |= {name: metadata.version(name) for name in ("distrt", "numba")}
    print("; ".join(f"{key} {value}" for key, value in machine.items() if value), flush=True)

    results: list[dict[str, Any]] = []
    for result in all_results(options):
        if not results or results[-1]["row"] != result["row"]:
            print(f"\n{report.TITLES[result['row']]}")
        print(report.text(result), flush=True)
        results.append(result)
        if options.json:
            whole = {"machine": machine, "device": options.device, "results": results}
            options.json.write_text(json.dumps(whole, indent=1) + "\n")
    if count := sum(bool(result.get("problems")) for result in results):
        raise JobError(f"{count} of {len(results)} rows have a problem.")
    return all(figure["met"] for result in results for figure in result["figures"].values())


if __name__ == "__main__":
    try:
        sys.exit(0 if main(parse()) else 1)
    except JobError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
