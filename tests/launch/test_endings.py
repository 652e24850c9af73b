"""Failures, signals and what a job leaves behind. Every run also checks that no process is left."""

import signal
import uuid
from pathlib import Path

import psutil
import pytest

from distrt_launch import _mpi

SAVES_ON_SIGTERM = """
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(3)
        Path(f"saved-{rank}").touch()
        sys.exit(0)
    import distrt
    signal.signal(signal.SIGTERM, save)
    ready()
    time.sleep(600)
"""
LEAVES_A_DAEMON = """
    subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True)
    ready()
    time.sleep(float(sys.argv[1]))
"""


def test_an_exit_status_ends_the_job_while_another_rank_sleeps(launcher):
    launcher.script("""
        import distrt
        if rank == 1:
            sys.exit(7)
        time.sleep(600)
    """)
    done = launcher.run("-n", 2, "job.py")
    assert done.returncode == 7
    assert done.stderr == f"distrt: rank 1 exited with status 7 at {launcher.folder}/job.py:10.\n"


def test_the_job_ends_with_the_traceback_of_the_rank_that_raised(launcher):
    launcher.script("""
        import distrt as flow
        if rank == 2:
            raise ValueError("bad " + "batch")
        flow.comm.barrier()
    """)
    done = launcher.run("-n", 3, "--log-dir", ".", "job.py")
    assert done.returncode == 1
    assert done.stderr.startswith("distrt: rank 2 ")
    assert done.stderr.endswith("ValueError: bad batch\n")
    assert done.stderr.count("Traceback") == 1
    assert "_runner" not in done.stderr
    assert (launcher.folder / "rank-2.log").read_text() == done.stderr


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def broken(:", "SyntaxError: invalid syntax"),
        ("sys.exit('no ' + 'data')", "no data"),
    ],
)
def test_a_failure_of_every_rank_without_distrt_is_reported_once(launcher, source, ending):
    launcher.script(source)
    done = launcher.run("-n", 2, "job.py")
    assert done.returncode == 1
    assert done.stderr.endswith(f"{ending}\n")
    assert done.stderr.count(ending) == 1


def test_the_first_failure_wins_and_its_exit_handlers_finish(launcher):
    launcher.script("""
        import atexit
        if rank == 1:
            atexit.register(lambda: (ready(), time.sleep(1.5), print("uploaded")))
            sys.exit(5)
        wait_for("ready-1")
        os._exit(6)
    """)
    done = launcher.run("-n", 2, "job.py")
    assert (done.returncode, done.stdout) == (5, "uploaded\n")


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
        ("os._exit(0)", 1, "rank 1 left through os._exit"),
    ],
)
def test_a_rank_that_vanishes_is_named_with_what_the_others_were_doing(
    launcher, ending, status, message
):
    launcher.script(f"""
        import distrt as flow
        if rank == 0:
            os.symlink(os.environ["DISTRT_REPORT_DIR"], "reports")
            flow.comm.barrier()
        wait_for("reports/waiting-0.txt")
        {ending}
    """)
    done = launcher.run("-n", 2, "job.py")
    waiting, cause = done.stderr.splitlines()
    assert done.returncode == status
    assert waiting.startswith("distrt: rank 0 was waiting for rank 1")
    assert "job.py:11" in waiting
    assert message in cause
    assert not (launcher.folder / "reports").exists()


def test_a_rank_that_never_imports_distrt_does_not_leave_the_others_waiting(launcher):
    launcher.script("if rank == 0: import distrt")
    done = launcher.run("-n", 2, "job.py")
    assert done.returncode == 1
    assert "rank 1 ended without importing distrt" in done.stderr


def test_an_mpi_abort_gives_its_status(launcher):
    launcher.script("""
        from mpi4py import MPI
        if rank == 1:
            MPI.COMM_WORLD.Abort(9)
        time.sleep(600)
    """)
    done = launcher.run("-n", 2, "job.py")
    assert done.returncode == 9
    # Under Open MPI the rank exits by itself, before mpiexec ends the others.
    is_mpich = _mpi.find_library().family == _mpi.MPICH
    assert ("MPI aborted the job" if is_mpich else "rank 1 exited with status 9") in done.stderr


def test_timeout_limits_the_wait_for_a_slow_rank(launcher):
    launcher.script("""
        import distrt as flow
        time.sleep(600 * rank)
        flow.comm.barrier()
    """)
    done = launcher.run("-n", 2, "--timeout", 1, "job.py")
    assert done.returncode == 1
    assert "rank 1" in done.stderr


@pytest.mark.parametrize(("grace", "saved"), [(10, 2), (1, 0)])
def test_sigterm_gives_the_ranks_the_grace_period(launcher, grace, saved):
    launcher.script(SAVES_ON_SIGTERM)
    process = launcher.start("-n", 2, "--grace", grace, "--max-restarts", 1, "job.py")
    launcher.wait_until_ready(process)
    process.terminate()
    done = launcher.finish(process)
    assert done.returncode == 143
    assert len(list(launcher.folder.glob("saved-*"))) == saved
    assert ("killed ranks 0, 1" in done.stderr) == (not saved)
    assert done.stderr.endswith("distrt: stopped by SIGTERM.\n")


def test_the_grace_period_holds_when_a_scheduler_signals_every_process(launcher):
    launcher.script(SAVES_ON_SIGTERM)
    process = launcher.start("-n", 2, "--grace", 100, "--max-restarts", 1, "job.py")
    launcher.wait_until_ready(process)
    for each in psutil.Process(process.pid).children(recursive=True):
        each.terminate()
    done = launcher.finish(process)
    assert (done.returncode, done.stderr) == (143, "distrt: stopped by SIGTERM.\n")
    assert len(list(launcher.folder.glob("saved-*"))) == 2


def test_ctrl_c_reaches_each_rank_and_a_second_one_does_not_wait(launcher):
    launcher.script("""
        try:
            ready()
            time.sleep(600)
        except KeyboardInterrupt:
            Path(f"ready-again-{rank}").touch()
            time.sleep(600)
    """)
    process = launcher.start("-n", 2, "--grace", 600, "job.py")
    for marks in (2, 4):
        launcher.wait_until_ready(process, marks)
        process.send_signal(signal.SIGINT)
    assert launcher.finish(process).returncode == 130


def test_a_daemon_does_not_outlive_a_job_that_succeeds(launcher):
    launcher.script(LEAVES_A_DAEMON)
    assert launcher.run("-n", 2, "job.py", 0).returncode == 0


@pytest.mark.parametrize("victim", ["launcher", "mpiexec", "supervisor"])
def test_no_process_outlives_a_sigkill(launcher, victim):
    launcher.script(LEAVES_A_DAEMON)
    process = launcher.start("-n", 2, "job.py", 600)
    launcher.wait_until_ready(process)
    root = psutil.Process(process.pid)
    family = root.children(recursive=True)
    supervisor = next(each.parent() for each in family if "job.py" in each.cmdline())
    mpiexec = next(each for each in root.children() if each.children())
    {"launcher": root, "mpiexec": mpiexec, "supervisor": supervisor}[victim].kill()
    done = launcher.finish(process, patience=20 if victim == "launcher" else 0)
    assert done.returncode != 0


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), signal.SIGKILL)",
        "os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)",
        "MPI.COMM_WORLD.Abort(9)",
    ],
)
def test_a_job_removes_its_own_files_from_dev_shm_and_no_others(launcher, ending):
    launcher.script(f"""
        import mmap
        with open(sys.argv[1], "rb") as file:
            dataset = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        import distrt as flow
        from mpi4py import MPI
        Path(sys.argv[2]).touch()
        Path(f"maps-{{rank}}").write_text(Path("/proc/self/maps").read_text())
        flow.comm.barrier()
        {ending}
    """)
    dataset, other_job = (Path("/dev/shm", n + uuid.uuid4().hex) for n in ("data", "mpich_shm_"))
    try:
        dataset.write_text("samples")
        assert launcher.run("-n", 2, "job.py", dataset, other_job).returncode != 0
        words = [
            word for maps in launcher.folder.glob("maps-*") for word in maps.read_text().split()
        ]
        mapped = {Path(word) for word in words if word.startswith("/dev/shm/")}
        assert len(mapped) > 1
        assert {path for path in mapped if path.exists()} == {dataset}
        assert other_job.exists()
    finally:
        dataset.unlink(missing_ok=True)
        other_job.unlink(missing_ok=True)
