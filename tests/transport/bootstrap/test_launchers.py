"""A launcher that MPI cannot use gets an error with the remedy, and others are left alone."""

import subprocess
import sys

import pytest

from distrt_launch import _mpi
from tests.jobs import run_job

SIZE = "import distrt as flow; print(flow.env.get_world_size())"
#: What PyTorch's launchers, and those of OneFlow and DeepSpeed, give each process.
WORKER = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
TORCHRUN = {**WORKER, "TORCHELASTIC_RUN_ID": "none"}


@pytest.mark.parametrize(
    "env",
    [
        {"OMPI_COMM_WORLD_SIZE": "2"},
        {"SLURM_STEP_NUM_TASKS": "2"},
        {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1.0"},
        {"PMI_RANK": "1"},
    ],
    ids=lambda env: next(iter(env)),
)
def test_a_launcher_that_does_not_match_the_library_is_an_error(env):
    if "PMIX_RANK" in env and _mpi.find_library().family == _mpi.OPEN_MPI:
        pytest.skip("Open MPI speaks PMIx")
    job = run_job("import distrt", 1, launcher="python", env=env)
    assert job.returncode == 1
    for words in ("the launcher does not match the MPI library", "MPI4PY_LIBMPI", "--mpi=pmi2"):
        assert words in job.stderr


def test_torchrun_gets_the_line_to_use_instead(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(SIZE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *rendezvous, "-m", "train", "--name", "a b"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "distrt run -n 2 -m train --name 'a b'\n" in done.stderr


@pytest.mark.parametrize(
    ("source", "launcher", "env"),
    [
        (SIZE, "python", WORKER),
        (SIZE, "mpiexec", TORCHRUN),
        (f"from mpi4py import MPI; {SIZE}", "python", TORCHRUN),
    ],
    ids=["a similar launcher", "torchrun inside a rank", "MPI started by the script"],
)
def test_workers_that_would_run_apart_are_an_error(source, launcher, env):
    job = run_job(source, 1, launcher=launcher, env=env, args=["--lr=1"])
    assert job.returncode == 1
    assert "distrt run -n 2 /" in job.stderr and "job.py --lr=1\n" in job.stderr


def test_a_world_size_that_no_launcher_stands_behind_is_a_warning():
    job = run_job(SIZE, 1, launcher="python", env={"RANK": "0", "WORLD_SIZE": "2"})
    assert (job.returncode, job.stdout) == (0, "1\n")
    assert "distrt run -n 2 " in job.stderr


@pytest.mark.parametrize(
    ("launcher", "ranks", "env"),
    [("python", 1, {**TORCHRUN, "WORLD_SIZE": "1"}), ("mpiexec", 2, {**WORKER, "WORLD_SIZE": "8"})],
)
def test_the_same_variables_do_no_harm_to_a_whole_job(launcher, ranks, env):
    job = run_job(SIZE, ranks, launcher=launcher, env=env)
    assert (job.returncode, job.output) == (0, f"{ranks}\n" * ranks)


def test_a_plan_ignores_them():
    assert run_job(SIZE, 4, launcher="plan", env=TORCHRUN).returncode == 0
