"""Finding a launcher that matches the library, and saying so."""

import json
import os
import queue
import sys

import pytest

from distrt_launch import _mpi, _wire
from distrt_launch._errors import LaunchError

DOCTOR = (sys.executable, "-m", "distrt_launch", "doctor")
BANNERS = {_mpi.MPICH: "HYDRA build details:", _mpi.OPEN_MPI: "mpirun (Open MPI) 5.0.0"}


def fake_mpiexec(folder, matching):
    """A program that claims to be an mpiexec, and starts nothing."""
    ours = _mpi.find_library().family
    family = next(family for family in BANNERS if (family == ours) == matching)
    path = folder / "mpiexec"
    path.write_text(f"#!/bin/sh\necho '{BANNERS[family]}'\n[ $1 = --version ] || exit 3\n")
    path.chmod(0o755)
    return str(path)


def test_another_mpi_on_path_is_passed_over_with_a_warning(launcher):
    other = fake_mpiexec(launcher.folder, matching=False)
    path = f"{launcher.folder}{os.pathsep}{os.environ['PATH']}"
    done = launcher.run(program=DOCTOR, env={"PATH": path})
    assert done.returncode == 0, done.stdout
    for subject in ("MPI library", "matches", "CUDA-aware", "CuPy", "cuDNN", "NCCL", "agreed"):
        assert subject in done.stdout
    assert f"{other} belongs to" in done.stdout


def test_a_site_mpi_that_the_bundled_one_hides_is_named_with_its_setting(launcher):
    if os.environ.get("MPI4PY_LIBMPI"):
        pytest.skip("the library has been chosen")
    for name in ("bin", "lib"):
        (launcher.folder / name).mkdir()
    fake_mpiexec(launcher.folder / "bin", matching=True)
    (library := launcher.folder / "lib" / "libmpi.so").touch()
    path = [os.path.dirname(sys.executable), str(launcher.folder / "bin"), os.environ["PATH"]]
    done = launcher.run(program=DOCTOR, env={"PATH": os.pathsep.join(path)})
    assert done.returncode == 0, done.stdout
    assert "warning  site's MPI" in done.stdout and f"MPI4PY_LIBMPI={library}" in done.stdout


def test_a_chosen_launcher_of_another_mpi_is_refused(launcher):
    launcher.script("print('ran')")
    env = {"DISTRT_MPIEXEC": fake_mpiexec(launcher.folder, matching=False)}
    done = launcher.run("-n", 2, "job.py", env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert "MPI4PY_LIBMPI" in done.stderr


def test_a_missing_library_is_a_problem_with_a_remedy(launcher):
    done = launcher.run(program=DOCTOR, env={"MPI4PY_LIBMPI": str(launcher.folder / "libmpi.so")})
    assert done.returncode == 1
    assert "PROBLEM  MPI library" in done.stdout
    assert "pip install" in done.stdout


def test_a_launcher_that_starts_nothing_is_quoted_and_not_retried(launcher):
    launcher.script("")
    env = {"DISTRT_MPIEXEC": fake_mpiexec(launcher.folder, matching=True)}
    done = launcher.run("-n", 2, "--max-restarts", 3, "job.py", env=env)
    assert done.returncode == 3
    assert done.stderr.count("did not start ranks 0, 1") == 1
    assert done.stderr.splitlines()[-1] in BANNERS.values()


def test_only_a_holder_of_the_secret_reaches_the_launcher():
    served = queue.SimpleQueue()
    listener = _wire.Listener([], served.put)
    listener.start()
    try:
        with pytest.raises(LaunchError, match="cannot reach the launcher"):
            _wire.connect(json.dumps({**json.loads(listener.connection_info), "secret": "wrong"}))
        invited = _wire.connect(listener.connection_info)
        invited.send("hello")
        accepted = served.get(timeout=30)
        assert accepted.receive() == {"kind": "hello"}
        invited.close()
        accepted.close()
    finally:
        listener.close()
