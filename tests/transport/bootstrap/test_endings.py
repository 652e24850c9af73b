"""Real jobs that diverge, fail or exit early end promptly, with one report that says why."""

import json
import re
import textwrap

import pytest

from distrt_launch import _mpi
from tests.jobs import run_job

PRELUDE = """\
import os, signal, sys, time
import numpy as np
import distrt as flow
from distrt import _transport as transport
from distrt._backends import cpu_backend

rank = flow.env.get_rank()

def barrier(*ranks, name="a barrier"):
    group = transport.group(ranks) if ranks else transport.world_group()
    transport.current.agree(group, transport.CollectiveDescriptor(name))

def send(peer, size):
    header = transport.Header((size,), "float64", "cpu")
    transport.current.send(peer, cpu_backend, np.zeros(size), header)

barrier()
"""


def run(source, ranks, **options):
    return run_job(PRELUDE + textwrap.dedent(source), ranks, **options)


def report_of(source, ranks, **options):
    """The standard error of a job that must fail with exactly one report."""
    job = run(source, ranks, **options)
    assert job.returncode != 0, job.output
    assert job.stderr.count("distrt: ") == 1, job.output
    return job.stderr


def test_an_exception_ends_the_job_with_its_traceback_and_keeps_what_was_printed():
    source = """
        sys.stdout.reconfigure(write_through=False, line_buffering=False)
        print("printed by", rank)
        if rank == 2:
            raise KeyError("lost")
        barrier()
    """
    job = run(source, 3)
    assert job.returncode != 0
    assert job.stderr.count("Traceback") == 1
    assert "rank 2 raised an exception" in job.stderr
    assert 'raise KeyError("lost")' in job.stderr
    assert "printed by 2" in job.stdout


def test_an_uncaught_divergence_error_is_printed_once():
    report = report_of('barrier(name="one thing" if rank else "another")', 3)
    assert report.count("DivergenceError: ") == 1
    assert "rank 0: another" in report
    assert "ranks 1, 2: one thing" in report


@pytest.mark.parametrize(
    ("leave", "words"),
    [
        ("pass", "rank 1: has reached the end of its program"),
        ("from mpi4py import MPI; MPI.Finalize()", "rank 1: has called MPI.Finalize()"),
        ("raise SystemExit(7)", ": raise SystemExit(7)\n"),
        (
            "import threading; threading.Timer(600, print).start(); sys.exit(4)",
            "rank 1: has exited with 4, but a thread runs on",
        ),
    ],
)
def test_waiting_for_a_rank_that_has_left(leave, words):
    report = report_of(f"if rank == 1:\n    {leave}\nelse:\n    barrier()", 3)
    assert "rank 1 has exited" in report
    assert words in report
    assert re.search(
        r"ranks 0, 2: waits in a barrier\n +at .*job.py:\d+: transport.current.agree", report
    )


def test_an_exit_status_ends_the_job_while_another_rank_sleeps():
    job = run("if rank == 1:\n    sys.exit(7)\ntime.sleep(600)", 2)
    assert job.returncode == 7
    assert re.search(r"rank 1: has exited with status 7\n +at .*: sys.exit\(7\)", job.stderr)


def test_os_exit_is_a_failure_unless_all_ranks_are_leaving():
    report = report_of("os._exit(0) if rank else barrier()", 2)
    assert re.search(r"rank 1: has called os._exit\(0\)\n +at .*job.py:\d+: os._exit", report)
    job = run("print('done', flush=True)\nos._exit(0)", 2)
    assert (job.returncode, job.stdout.count("done"), job.stderr) == (0, 2, "")


def test_a_rank_that_ends_before_the_import_does_not_leave_the_others_in_it():
    if _mpi.find_library().family == _mpi.OPEN_MPI:
        pytest.skip("distrt cannot watch ranks that wait inside Open MPI's own start-up")
    job = run_job("import os\nif os.environ['PMI_RANK'] != '1':\n    import distrt", 2)
    assert job.returncode != 0
    assert "rank 1 ended before importing distrt" in job.stderr
    assert re.search(r"rank 0: waits in the import.*\n +at .*job.py:3: import distrt", job.stderr)


def test_a_cycle_of_waiting_ranks():
    report = report_of(
        "barrier(*sorted([rank, (rank + 1) % 3])) if rank < 3 else time.sleep(600)", 4
    )
    assert "ranks 0, 1, 2 are waiting for each other" in report
    assert "rank 3: is busy" in report


def test_transfers_among_different_ranks_never_pair_up():
    report = report_of(
        "barrier(0, 1, name='a pair') if rank == 0 else barrier()\nprint('passed')", 3
    )
    assert "different sets of ranks" in report or "waiting for each other" in report
    assert "rank 0: waits in a pair" in report


def test_the_same_ranks_in_another_order_are_another_group():
    report = report_of("barrier(rank, 1 - rank, name=f'order {rank}')", 2)
    assert "ranks 0, 1 reached transfers among different sets of ranks" in report
    assert "rank 0: waits in order 0" in report
    assert "rank 1: waits in order 1" in report


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("send(1 - rank, 100_000)", "ranks 0, 1 are waiting for each other"),
        (
            "barrier() if rank else transport.current.receive_header(1)",
            "rank 0: waits in recv from rank 1",
        ),
        ("rank or transport.current.receive_header(1)", "rank 1 has exited"),
        ("rank or send(1, 1)", "rank 1 exited without receiving what rank 0 sent"),
    ],
)
def test_sends_and_receives_that_do_not_match(source, words):
    assert words in report_of(source, 2)


def test_a_slow_rank_is_named_and_then_its_stack_is_shown():
    source = """
        def crunch():
            while True:
                pass
        crunch() if rank == 1 else time.sleep(600) if rank == 2 else barrier()
    """
    job = run(source, 3, env={"DISTRT_WARN_AFTER": "0.5", "DISTRT_TIMEOUT": "2"})
    assert job.returncode != 0
    warning, report = job.stderr.split("distrt: timed out")
    assert warning.count("still waiting for ranks 1, 2 after 0.5 s") == 1
    assert re.search(
        r"rank 0: waits.*in barrier.*rank 1: is busy.*in crunch.*rank 2:", report, re.S
    )


def test_slow_ranks_and_early_finishers_are_no_error_and_use_little_cpu():
    source = """
        try:
            sys.exit(3)
        except SystemExit as request:
            assert request.code == 3
        if rank == 3:
            sys.exit()
        if rank == 0:
            time.sleep(2)
        cpu, clock = time.process_time(), time.monotonic()
        # A chain of waiting ranks that ends at a busy one.
        if rank < 2:
            barrier(0, 1)
        if rank > 0:
            barrier(1, 2)
            assert time.process_time() - cpu < 0.25 * (time.monotonic() - clock)
        if rank == 0:
            time.sleep(4)
            print("finished")
    """
    job = run(source, 4, env={"DISTRT_TIMEOUT": "3.9"})
    assert (job.returncode, job.stdout, job.stderr) == (0, "finished\n", "")


def test_a_signal_handler_runs_during_a_wait_and_may_not_communicate():
    source = """
        def handler(*_):
            try:
                barrier()
            except RuntimeError as error:
                print(error, flush=True)
            open(sys.argv[0] + ".flag", "w").close()
        if rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        while rank == 1 and not os.path.exists(sys.argv[0] + ".flag"):
            time.sleep(0.05)
        barrier()
    """
    job = run(source, 2)
    assert job.returncode == 0, job.output
    assert "let a signal handler set a flag" in job.stdout


def test_a_rank_that_leaves_in_the_middle_of_a_transfer():
    source = """
        group, descriptor = transport.world_group(), transport.CollectiveDescriptor("a copy")
        if rank == 1:
            try:
                strided = np.zeros((4, 4))[:, ::2]
                transport.current.exchange(group, descriptor, 0, cpu_backend, [(0, strided)], [])
            except ValueError:
                pass
        else:
            transport.current.exchange(group, descriptor, 0, cpu_backend, [], [(1, np.zeros(8))])
    """
    assert "rank 1 has exited in the middle of a transfer" in report_of(source, 2)


def test_reports_go_to_the_launcher_if_there_is_one(tmp_path):
    source = """
        waiting = os.path.join(os.environ["DISTRT_REPORT_DIR"], "waiting-0.txt")
        ready = sys.argv[0] + ".ready"
        if rank == 1:
            while not (os.path.exists(ready) and os.path.exists(waiting)):
                time.sleep(0.05)
            print(open(waiting).read())
        else:
            # On a busy machine the first barrier may have left a report too, which is gone now.
            open(ready, "w").close()
        barrier()
        assert rank == 1 or not os.path.exists(waiting)
        barrier()
        1 / (1 - rank)
        # Stopping the other ranks is the launcher's job, and there is none here.
        while not os.path.exists(waiting.replace("waiting-0.txt", "failure-1.json")):
            time.sleep(0.05)
        os._exit(1)
    """
    job = run(source, 2, env={"DISTRT_REPORT_DIR": str(tmp_path)})
    assert re.search(r"waiting for rank 1 in a barrier at .*job.py:\d+\n", job.stdout)
    assert "Traceback" not in job.output
    report = json.loads((tmp_path / "failure-1.json").read_text())
    assert (report["rank"], report["status"]) == (1, 1)
    assert "ZeroDivisionError" in report["text"]


def test_a_report_is_printed_if_the_launchers_folder_is_out_of_reach(tmp_path):
    env = {"DISTRT_REPORT_DIR": str(tmp_path / "missing")}
    assert "ZeroDivisionError" in report_of("1 / rank\nbarrier()", 2, env=env)
