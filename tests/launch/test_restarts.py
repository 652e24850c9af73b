"""Starting a failed job again: on one host, and on hosts that are loopback addresses."""

import os
import signal

import pytest

from distrt_launch import _mpi

# Stands in for ssh. A host does not answer while there is a file that is named after it. Then
# mpiexec is killed, so that the tests need not wait for the launcher to give up on it.
REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
if [ -e "down-$host" ]; then kill -KILL $PPID; exit 255; fi
exec env -i PATH="$PATH" TEST_JOB_MARK="$TEST_JOB_MARK" ADDRESS="$host" sh -c "$*"
"""
# The host 127.0.0.2 goes down in the first start.
LOSES_A_HOST = """
    count, address = os.environ["DISTRT_RESTART_COUNT"], os.environ.get("ADDRESS")
    if count != "0":
        print(os.environ["WORLD_SIZE"], rank, address)
        sys.exit(0)
    if address == "127.0.0.2":
        Path(f"down-{address}").touch()
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)
"""


@pytest.fixture
def start(launcher):
    if _mpi.find_library().family != _mpi.MPICH:
        pytest.skip("Open MPI takes every loopback address for this host")
    shell = launcher.folder / "ssh"
    shell.write_text(REMOTE_SHELL)
    shell.chmod(0o755)
    env = {
        "HYDRA_LAUNCHER": "ssh",
        "HYDRA_LAUNCHER_EXEC": str(shell),
        "HYDRA_IFACE": "lo",
        "DISTRT_LAUNCHER_ADDRESS": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "5",
        "TMPDIR": str(launcher.folder),
        "GREETING": "hello",
    }
    return lambda *words: launcher.start(*words, "job.py", env=env)


@pytest.mark.parametrize(("restarts", "status"), [(1, 4), (5, 0)])
def test_a_failed_job_is_run_again(launcher, restarts, status):
    launcher.script("""
        count = int(os.environ["DISTRT_RESTART_COUNT"])
        if rank == 1:
            print(count)
            sys.exit(4 if count < 2 else 0)
    """)
    done = launcher.run("-n", 2, "--max-restarts", restarts, "--min-ranks", 1, "job.py")
    assert done.returncode == status
    assert done.stdout.split() == ["0", "1", "2"][: restarts + 1]


def test_a_job_that_mpi_aborts_is_run_again(launcher):
    launcher.script("""
        from mpi4py import MPI
        if os.environ["DISTRT_RESTART_COUNT"] == "0":
            MPI.COMM_WORLD.Abort(9) if rank else time.sleep(600)
    """)
    done = launcher.run("-n", 2, "--max-restarts", 1, "job.py")
    assert done.returncode == 0, done.stderr
    assert "restarting the job (1 of 1)" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_a_failed_job_stops_prevents_the_restart(launcher, number):
    launcher.script("""
        if rank == 1:
            wait_for("handles")
            sys.exit(4)
        signal.signal(signal.SIGTERM, lambda *_: ready())
        Path("handles").touch()
        wait_for("signalled")
    """)
    process = launcher.start("-n", 2, "--max-restarts", 1, "--grace", 100, "job.py")
    launcher.wait_until_ready(process, 1)
    process.send_signal(number)
    (launcher.folder / "signalled").touch()
    done = launcher.finish(process)
    assert done.returncode == 4
    assert "restarting" not in done.stderr


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        (["--min-ranks", 2], ["2 0 None", "2 1 127.0.0.3"]),
        (["-n", 2], ["2 0 None", "2 1 127.0.0.3"]),  # the third host was a spare
        ([], []),
    ],
)
def test_a_job_goes_on_without_a_host_if_enough_slots_are_left(launcher, start, options, lines):
    launcher.script(LOSES_A_HOST)
    hosts = "localhost:1,127.0.0.2:1,127.0.0.3:1"
    done = launcher.finish(start("--hosts", hosts, "--max-restarts", 1, *options))
    assert sorted(done.stdout.splitlines()) == lines, done.stderr
    assert (done.returncode == 0) == bool(lines)
    assert "no answer from 127.0.0.2." in done.stderr
    assert ("2 of 3 ranks, and --min-ranks is 3" in done.stderr) == (not lines)


def test_a_host_that_is_down_at_first_joins_at_the_next_start(launcher, start):
    launcher.script("""
        print(os.environ["WORLD_SIZE"])
        if os.environ["DISTRT_RESTART_COUNT"] == "0":
            os.unlink("down-127.0.0.2")
            sys.exit(4)
    """)
    (launcher.folder / "down-127.0.0.2").touch()
    process = start("--hosts", "localhost,127.0.0.2", "--max-restarts", 1, "--min-ranks", 1)
    done = launcher.finish(process)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "2"]), done.stderr


def test_a_job_on_several_hosts_names_the_site_mpi_that_it_does_not_use(
    launcher, start, monkeypatch
):
    launcher.script("")
    site = launcher.folder / "site"
    for path in (site / "bin/mpiexec", site / "lib/libmpi.so"):
        path.parent.mkdir(parents=True)
        path.touch(0o755)
    monkeypatch.setenv("PATH", f"{site / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("MPI4PY_LIBMPI", raising=False)
    done = launcher.finish(start("--hosts", "localhost,127.0.0.2"))
    assert done.returncode == 0
    assert f"set MPI4PY_LIBMPI={site / 'lib/libmpi.so'}" in done.stderr


def test_what_describes_this_host_stays_here(launcher, start):
    launcher.script("print(*map(os.environ.get, ['GREETING', 'CUDA_VISIBLE_DEVICES', 'TMPDIR']))")
    done = launcher.finish(start("--hosts", "localhost,127.0.0.2"))
    assert sorted(done.stdout.splitlines()) == [f"hello 5 {launcher.folder}", "hello None None"]
