"""Programs on global tensors whose ranks part ways, under both launchers."""

import re
import textwrap

import pytest

from tests.jobs import run_job

PRELUDE = """\
import sys, time
import distrt as flow
rank, everyone = flow.env.get_rank(), flow.placement.all("cpu")
x = flow.ones(6, 6, placement=everyone, sbp=flow.sbp.split(0))
x.numpy()
"""
either_launcher = pytest.mark.parametrize("launcher", ["mpiexec", "distrt"])


def run(source, ranks, launcher="mpiexec"):
    return run_job(PRELUDE + textwrap.dedent(source).lstrip(), ranks, launcher=launcher)


def test_one_rank_may_print_global_tensors():
    source = """
        partial = flow.ones(2).to_global(everyone, flow.sbp.partial_sum)
        if rank == 0:
            print(x, partial)
        assert partial.tolist() == [2, 2]
    """
    job = run(source, 2)
    assert job.returncode == 0, job.output


@either_launcher
def test_a_read_on_one_rank_never_pairs_with_another_transfer(launcher):
    source = """
        y = x * 2
        if rank == 0:
            x.numpy()
        y.to_global(sbp=flow.sbp.broadcast)
    """
    job = run(source, 3, launcher)
    assert job.returncode != 0
    assert job.stderr.count("the ranks have diverged") == 1, job.output
    assert re.search(r"rank 0: .*\n +at .*job.py:8: x.numpy\(\)", job.stderr)
    assert re.search(r"ranks 1, 2: .*\n +at .*job.py:9: y.to_global", job.stderr)


def test_tensors_that_differ_only_in_a_number_never_pair():
    job = run("a, b = x * 2, x * 3\nprint((a if rank else b).numpy())", 2)
    assert (job.stdout, job.stderr.count("computed by different ops")) == ("", 1), job.output


def test_the_line_is_the_users_when_a_library_is_in_between():
    source = """
        import numpy as np
        if rank == 0:
            flow.save({"x": x}, sys.argv[0] + ".safetensors")
        np.testing.assert_array_equal(x, 1)
    """
    report = run(source, 2).stderr
    assert re.search(r"rank 0: .*\n +at .*job.py:8: flow.save", report)
    assert re.search(r"rank 1: .*\n +at .*job.py:9: np.testing", report)


def test_an_op_or_a_transfer_under_autocast_on_one_rank_only():
    source = """
        w = flow.ones(6, 6, placement=everyone, sbp=flow.sbp.broadcast)
        with flow.autocast("cpu", enabled=rank == 0):
            y = x @ w
        try:
            y.float().numpy()
        except flow.DivergenceError as error:
            assert "autocast" in str(error)
        else:
            raise AssertionError
        assert x.sum().item() == 36
        try:
            with flow.autocast("cpu", enabled=rank == 0):
                flow.comm.all_reduce(flow.ones(2))
                x.numpy()
        except flow.DivergenceError as error:
            assert "one transfer under different autocast scopes" in str(error)
            assert "x.numpy()" in str(error)
        else:
            raise AssertionError
    """
    job = run(source, 2)
    assert job.returncode == 0, job.output


@either_launcher
def test_a_rank_raises_while_the_others_gather(launcher):
    job = run("1 / (rank - 2)\nx.numpy()", 3, launcher)
    assert job.returncode != 0
    assert job.stderr.count("ZeroDivisionError") == 1, job.output
    assert "rank 2" in job.stderr


@either_launcher
def test_a_rank_ends_while_another_gathers(launcher):
    job = run("if rank == 0:\n    x.numpy()", 2, launcher)
    assert job.returncode != 0
    assert job.stderr.count("rank 1 has exited") == 1, job.output
    assert "job.py:7: x.numpy()" in job.stderr


@pytest.mark.parametrize("leave", ["sys.exit(7)", "raise SystemExit(7)"])
def test_an_exit_status_is_the_jobs(leave):
    job = run(f"if rank == 1:\n    {leave}\ntime.sleep(600)", 2, "distrt")
    assert job.returncode == 7, job.output


def test_a_crash_shows_its_line_and_keeps_the_lines_that_were_printed():
    source = """
        import os, signal
        print("printed by", rank)
        x.numpy()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGABRT)
        x.numpy()
    """
    job = run_job(PRELUDE + textwrap.dedent(source).lstrip(), 2, env={"PYTHONUNBUFFERED": ""})
    assert job.returncode != 0
    assert {"printed by 0", "printed by 1"} <= set(job.stdout.splitlines())
    assert 'job.py", line 10' in job.stderr


def test_a_killed_rank_ends_the_job():
    job = run("import os\nif rank == 1:\n    os.kill(os.getpid(), 9)\nx.numpy()", 2)
    assert job.returncode != 0
