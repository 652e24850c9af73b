"""Ranks on a host share its cores."""

import os
import sys

import pytest

from distrt._backends.cpu import threads
from tests.jobs import launch_command, run_job

CORES = min(len(os.sched_getaffinity(0)), threads._cgroup_quota())
UNSET = {f"{name}_NUM_THREADS": "" for name in ("OMP", "OPENBLAS", "MKL")}
REPORT = """
import os, sys, numpy, threadpoolctl
import distrt as flow
assert "numba" not in sys.modules
import numba
def report():
    blas = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"}
    os.write(1, f"{flow.get_num_threads()} {blas} {numba.get_num_threads()}\\n".encode())
report()
"""


@pytest.mark.parametrize("how", ["distrt", "mpiexec"])
def test_two_ranks_take_half_of_the_cores_each(launcher, how):
    (launcher.folder / "job.py").write_text(REPORT)
    done = launcher.run("job.py", program=launch_command(how, 2), env=UNSET)
    share = max(1, int(CORES // 2))
    assert done.stdout.splitlines() == [f"{share} {{{share}}} {share}"] * 2, done.stderr


def test_the_users_choice_holds_and_can_be_raised_after_numba_is_loaded(launcher):
    source = f"{REPORT}flow.set_num_threads(2); report()"
    env = {**UNSET, "OMP_NUM_THREADS": "1", "DISTRT_EXPORTED_THREADS": ""}
    done = launcher.run(program=[sys.executable, "-c", source], env=env)
    most = min(2, len(os.sched_getaffinity(0)))
    assert done.stdout.splitlines() == ["1 {1} 1", f"2 {{2}} {most}"], done.stderr


@pytest.mark.parametrize(
    ("own", "launchers", "quota", "ranks", "environment", "expected"),
    [
        (16, 16, 99, 4, {}, 4),
        (16, 16, 99, 32, {}, 1),
        (4, 16, 99, 4, {}, 4),  # each rank is bound to its own cores
        (8, 16, 99, 4, {}, 4),  # two ranks are bound to each socket
        (1, 16, 99, 2, {}, 1),
        (16, 16, 6.5, 2, {}, 3),
        (16, 16, 99, 4, {"OMP_NUM_THREADS": "7,2"}, 7),
        (16, 16, 99, 4, {"OMP_NUM_THREADS": "many"}, 4),
        (16, 16, 99, 4, {"OMP_NUM_THREADS": "8", "DISTRT_EXPORTED_THREADS": "8"}, 4),
    ],
)
def test_the_share(monkeypatch, own, launchers, quota, ranks, environment, expected):
    limits = []
    monkeypatch.setattr(os, "environ", {**environment, "MKL_NUM_THREADS": "5"})
    monkeypatch.setattr(threads, "_affinity", lambda pid: set(range(own)))
    monkeypatch.setattr(threads, "_launcher_affinity", lambda: set(range(launchers)))
    monkeypatch.setattr(threads, "_cgroup_quota", lambda: quota)
    monkeypatch.setattr(threads, "_limit", lambda *limit: limits.append(limit))
    threads.share_cores(ranks)
    assert limits == [(expected, {"mkl": 5})]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2.5),
        ("3:cpu:/gone", {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads._cgroup_quota(tmp_path / "membership", tmp_path) == expected


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_count_changes_nothing(count, error):
    before = threads.get_num_threads()
    with pytest.raises(error, match="set_num_threads"):
        threads.set_num_threads(count)
    assert threads.get_num_threads() == before


def test_importing_numba_leaves_other_libraries_openmp_threads_alone():
    source = """
        import distrt, torch
        torch.set_num_threads(1)
        import numba
        print(torch.get_num_threads())
    """
    assert run_job(source, 1, launcher="python").stdout == "1\n"
