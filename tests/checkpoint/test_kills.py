"""A job that is killed at any point of a save leaves a whole checkpoint."""

import itertools
import json
import random

import pytest

from tests.jobs import run_job

PRELUDE = """
    import json, os, signal, sys
    import numpy as np
    import distrt as flow
    from distrt.checkpoint import _grid
    from tests.layouts import RANK, B, P, S, make

    folder = sys.argv[1]
    _grid.make_grid.__defaults__ = (_grid.HOST, 64)

    def numbered(number):
        values = np.full((4, 4), float(number))
        return {"s": make(values, S(0)), "b": make(values, B), "p": make(values, P), "n": number}

    def number_saved():
        if not flow.checkpoint.exists(folder):
            return None
        state = flow.checkpoint.load(folder, numbered(-1))
        assert all((state[key].numpy() == state["n"]).all() for key in "sbp")
        return state["n"]

    calls = []

    def die_at(point):
        '''Counts the calls that change the disk, and dies before one, or in mid-write.'''
        def watch(name, real):
            def call(*arguments):
                if len(calls) == point:
                    if name == "write":
                        real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                    os.kill(os.getpid(), signal.SIGKILL)
                calls.append(name)
                return real(*arguments)
            setattr(os, name, call)

        for name in ("mkdir", "write", "fsync", "close", "replace", "unlink"):
            watch(name, getattr(os, name))
"""


@pytest.mark.parametrize("mode", ["plain", "background"])
def test_one_rank_killed_at_every_point_of_a_first_save_and_of_an_overwrite(tmp_path, mode):
    source = """
    import itertools, shutil

    for before in (None, 1):
        found = []
        for point in itertools.count():
            shutil.rmtree(folder, ignore_errors=True)
            if before:
                flow.checkpoint.save(folder, numbered(before))
            if not os.fork():
                die_at(point)
                if handle := flow.checkpoint.save(folder, numbered(2), sys.argv[2] == "plain"):
                    handle.wait()
                os._exit(0)
            status = os.waitstatus_to_exitcode(os.wait()[1])
            assert status in (0, -signal.SIGKILL)
            found.append(number_saved())
            flow.checkpoint.save(folder, numbered(3))
            assert (number_saved(), len(os.listdir(folder))) == (3, 2)
            if status == 0:
                break
        print(json.dumps(found))
    """
    job = run_job(PRELUDE + source, 1, launcher="python", args=[tmp_path / "checkpoint", mode])
    assert job.returncode == 0, job.output
    for before, found in zip((None, 1), map(json.loads, job.stdout.splitlines()), strict=True):
        old = found.index(2)
        assert old > 10
        assert found == [before] * old + [2] * (len(found) - old)


def test_a_rank_of_a_real_job_killed_at_seeded_points(tmp_path):
    source = """
    number, victim, point = map(int, sys.argv[2:])
    found = number_saved()
    if RANK == 0:
        print(found, flush=True)
    flow.comm.barrier()
    die_at(point if RANK == victim else -1)
    flow.checkpoint.save(folder, numbered(number))
    open(f"{folder}.{RANK}", "w").write(str(len(calls)))
    """
    folder = tmp_path / "checkpoint"

    def run(number, victim=-1, point=-1):
        job = run_job(PRELUDE + source, 2, args=[folder, number, victim, point])
        assert (job.returncode == 0) == (victim < 0), job.output
        assert "Traceback" not in job.output
        return json.loads(job.stdout.split()[0].replace("None", "null"))

    assert run(0, victim=1, point=1) is None
    assert run(1) is None
    assert run(2) == 1
    counts = [int((tmp_path / f"checkpoint.{rank}").read_text()) for rank in range(2)]
    rng = random.Random(0)
    # The last points of each rank come after the new index is in place.
    points = [(rank, count - 1) for rank, count in enumerate(counts)]
    points += [(0, point) for point in rng.sample(range(counts[0] - 1), 4)]
    points += [(1, point) for point in rng.sample(range(counts[1] - 1), 2)]
    found = [run(number, *point) for number, point in enumerate(points, start=3)]
    found.append(run(99))
    assert found[:3] == [2, 3, 4]
    for number, (before, after) in enumerate(itertools.pairwise(found), start=3):
        assert after in (before, number)
    assert len(set(found)) < len(found)
    assert len(list(folder.iterdir())) == 3
