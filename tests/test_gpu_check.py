"""scripts/gpu-check.sh, as far as it can go without a GPU."""

import importlib
import math
import os
import subprocess
import sys
import time
import types
import zipfile

import psutil
import pytest

from distrt._backends.cuda import switches
from tests.jobs import ROOT


@pytest.fixture
def parts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = ("__main__", "runner", "stages", "installation")
    modules = {name.strip("_"): importlib.import_module(f"gpu_check.{name}") for name in names}
    return types.SimpleNamespace(**modules)


@pytest.fixture
def runner(parts, tmp_path):
    return parts.runner.Runner(parts.runner.Report(tmp_path / "report.md", []), os.environ, ROOT)


def test_a_stage_that_fails_or_hangs_stops_no_other_and_leaves_no_process(parts, runner):
    scripts = {"fails": "echo oops; exit 3", "hangs": "sleep 60 & echo $!; wait", "works": "true"}
    stages = [
        parts.runner.Stage(name, ["sh", "-c", script], limit=0.5 if name == "hangs" else 60)
        for name, script in scripts.items()
    ]
    runner.report.stages += stages
    runner.run(stages, math.inf)
    assert [s.verdict for s in stages] == ["FAILED: status 3", "FAILED: out of time", "passed"]
    assert "## fails: FAILED: status 3\n````\noops" in runner.report.path.read_text()
    pid = int(stages[1].output)
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    late = parts.runner.Stage("late", ["true"], 60)
    runner.run([late], time.monotonic())
    assert late.verdict == "not run"


def test_the_faulty_path_is_named(parts, runner):
    script = "case $DISTRT_CUDA_OFF in *,all | *,pools) ;; *) exit 1 ;; esac"
    stage = parts.runner.Stage("training", ["sh", "-c", script], 60)
    assert parts.main.find_faulty_path(runner, stage, math.inf, cores=8).endswith(": all, pools.")
    assert parts.stages.switches() == switches.PATHS


def test_only_missing_wheels_are_unpacked(parts, tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    for name in ("numpy", "not_installed"):
        with zipfile.ZipFile(wheels / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", "print('imported')")
            wheel.writestr(f"{name}-1.data/scripts/{name}-tool", "#!/bin/sh\necho ran")
    environment, unpacked = parts.installation.prepare(tmp_path, wheels)
    assert unpacked == ["not_installed-1-py3-none-any.whl"]
    # Without site-packages, the checkout is as if it were not installed.
    imports = [sys.executable, "-S", "-c", "import not_installed, distrt_launch, tests.jobs"]
    for command, output in ((imports, "imported\n"), (["not_installed-tool"], "ran\n")):
        assert subprocess.check_output(command, env=environment, cwd="/", text=True) == output


def test_without_a_gpu_the_report_is_red(tmp_path):
    report = tmp_path / "report.md"
    command = [ROOT / "scripts" / "gpu-check.sh", report, "--only", "probe capture"]
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run(command, env=environment, timeout=120).returncode == 1
    assert report.read_text().startswith("# GPU check: RED, 1 of 1")
    assert '"cuda" is not available' in report.read_text()


@pytest.fixture
def speed_stats(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "bench")
    return importlib.import_module("speed_stats")


def test_a_librarys_log_is_not_taken_for_a_measurement(speed_stats):
    lines = ["3f2a9c:7:7 [0] NCCL INFO Bootstrap", "", '{"bytes": 1}', "2.5e-05"]
    script = f"print(*{lines}, sep='\\n')"
    assert list(speed_stats.run(["-c", script], 60)) == [{"bytes": 1}, 2.5e-5]


def test_a_row_that_crashes_costs_no_other_row(speed_stats, monkeypatch):
    def timings(job, cases, options, budget):
        for case in cases:
            if case.batch == 2:
                raise speed_stats.JobError("a job ended with status -11.")
            yield {"seconds": {}, "shares_gpu": False, "problems": []}

    monkeypatch.setattr(speed_stats, "timings", timings)
    cases = [speed_stats.Case("resnet", "ResNet-50", batch) for batch in (1, 2, 4, 2)]
    rows = speed_stats.gpu_timings(cases, math.inf, None)
    assert [bool(row["problems"]) for row in rows] == [False, True, False, True]
