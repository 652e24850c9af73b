"""`checkpoint.save(..., wait=False)`."""

import contextlib
import fcntl
import os
import threading
import time
from unittest import mock

import pytest

import distrt as flow
from tests.checkpoint.support import failing, names_in, number_in, numbered, same_error
from tests.jobs import run_job
from tests.layouts import RANK, WORLD

LAST = WORLD - 1


@contextlib.contextmanager
def disk_held_up():
    released, write = threading.Event(), os.write
    with mock.patch.object(os, "write", lambda *a: released.wait(60) and write(*a)):
        try:
            yield
        finally:
            released.set()


@pytest.mark.mpi
def test_the_values_of_the_call_appear_without_a_wait(folder):
    state = numbered(1)
    with disk_held_up() if RANK == LAST else contextlib.nullcontext():
        handle = flow.checkpoint.save(folder, state, wait=False)
        for key in ("a", "sum"):
            state[key] *= 5
        state["number"] = 5
        assert not flow.checkpoint.exists(folder)
        flow.comm.barrier()
    deadline = time.monotonic() + 120
    while not flow.checkpoint.exists(folder):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    handle.wait()
    handle.wait()
    assert (number_in(folder), len(names_in(folder))) == (1, WORLD + 1)


@pytest.mark.mpi
def test_the_next_save_and_a_load_wait(folder):
    for number in range(3):
        flow.checkpoint.save(folder, numbered(number), wait=False)
    assert (number_in(folder), len(names_in(folder))) == (2, WORLD + 1)
    flow.checkpoint.save(folder, {"step": 3}, wait=False)
    assert flow.checkpoint.load(folder, {}) == {"step": 3}


@pytest.mark.mpi
@pytest.mark.parametrize(
    "function, rank, after", [("write", LAST, 0), ("fsync", LAST, 1), ("replace", 0, 0)]
)
def test_an_error_is_raised_on_all_ranks_where_they_wait(folder, function, rank, after):
    flow.checkpoint.save(folder, numbered(1))
    names = names_in(folder)
    with failing(function, rank, after):
        handle = flow.checkpoint.save(folder, numbered(2), wait=False)
        with same_error(OSError, "No space"):
            flow.checkpoint.save(folder, numbered(3))
    with same_error(OSError, "No space"):
        handle.wait()
    assert (names_in(folder), number_in(folder)) == (names, 1)
    flow.checkpoint.save(folder, numbered(4))


@pytest.mark.mpi
def test_a_process_that_is_forked_meanwhile_does_not_keep_the_lock(folder):
    with disk_held_up(), mock.patch("fcntl.flock", wraps=fcntl.flock) as flock:
        handle = flow.checkpoint.save(folder, numbered(1), wait=False)
        # A forked process has such a copy of each descriptor.
        copies = [os.dup(call.args[0]) for call in flock.call_args_list]
    handle.wait()
    flow.checkpoint.save(folder, numbered(2))
    assert len([os.close(copy) for copy in copies]) == (RANK == 0)


@pytest.mark.parametrize("ending, status, step", [("exit", 3, 2), ("full disk", 1, 1)])
def test_the_end_of_the_job_waits(tmp_path, ending, status, step):
    source = """
        import errno, os, sys, time
        import distrt as flow
        from tests.layouts import RANK, S, make

        folder, ending = sys.argv[1:]
        flow.checkpoint.save(folder, {"w": make([1.0, 1.0], S(0)), "step": 1})

        def slow(*arguments, write=os.write):
            if ending == "full disk" and RANK == 1:
                raise OSError(errno.ENOSPC, "No space left")
            time.sleep(0.7 if RANK == 0 else 0)
            return write(*arguments)

        os.write = slow
        flow.checkpoint.save(folder, {"w": make([2.0, 2.0], S(0)), "step": 2}, wait=False)
        if ending == "exit":
            sys.exit(3)
    """
    job = run_job(source, 2, args=[tmp_path / "run", ending])
    assert job.returncode == status, job.output
    assert ("No space left" in job.output) == (ending == "full disk")
    state = flow.checkpoint.load(tmp_path / "run", {"w": flow.zeros(2)})
    assert (state["step"], state["w"].tolist()) == (step, [step] * 2)
