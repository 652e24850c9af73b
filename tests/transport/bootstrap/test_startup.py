"""Which process owns MPI, and what the others see."""

import os

import pytest

import distrt as flow
from distrt_launch import _mpi
from tests.jobs import launch_command, run_job


@pytest.mark.mpi
def test_env_agrees_with_mpi():
    from mpi4py import MPI

    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    assert (flow.env.get_rank(), flow.env.get_world_size()) == (rank, size)
    assert (flow.env.get_local_rank(), flow.env.get_node_size()) == (rank, 1)
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), str(size))
    assert flow.env.all_device_placement("cpu").ranks.tolist() == list(range(size))


def test_plain_python_is_a_world_of_one_that_never_loads_mpi():
    source = """
        import os, sys
        import distrt as flow
        print(flow.env.get_world_size(), os.environ["RANK"], os.environ["LOCAL_RANK"])
        print("mpi4py" in sys.modules)
    """
    job = run_job(source, 1, launcher="python", env={"LOCAL_RANK": "5"})
    assert (job.returncode, job.output) == (0, "1 0 5\nFalse\n")


def test_descendants_know_the_rank_and_cannot_communicate():
    source = """
        import multiprocessing, os, subprocess, sys
        import distrt as flow
        from distrt import _transport as transport

        def barrier():
            everyone = transport.world_group()
            transport.current.agree(everyone, transport.CollectiveDescriptor("a barrier"))

        def child(rank, fresh):
            assert (flow.env.get_rank(), flow.env.get_world_size()) == (rank, 2)
            assert not (fresh and "mpi4py" in sys.modules)
            barrier()

        if sys.argv[1:]:
            child(int(sys.argv[1]), True)
        elif __name__ == "__main__":
            rank = flow.env.get_rank()
            worker = multiprocessing.get_context("spawn").Process(target=child, args=(rank, True))
            worker.start()
            worker.join()
            assert subprocess.run([sys.executable, __file__, str(rank)]).returncode == 1
            if os.fork() == 0:
                child(rank, False)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 1
            barrier()
    """
    job = run_job(source, 2)
    assert job.returncode == 0, job.output
    assert job.stderr.count("this process is a child of a rank") == 6, job.output


def test_a_rank_can_launch_a_job_of_its_own():
    if _mpi.find_library().family == _mpi.OPEN_MPI:
        pytest.skip("Open MPI's mpiexec does not run inside another")
    source = """
        import os, subprocess, sys
        import distrt as flow

        if sys.argv[1] == "inner":
            text = "{}={RANK}/{WORLD_SIZE} ".format(flow.env.get_rank(), **os.environ)
            os.write(1, text.encode())
        elif flow.env.get_rank() == 1:
            subprocess.run([*sys.argv[1:], __file__, "inner"], check=True, stdin=subprocess.DEVNULL)
    """
    job = run_job(source, 2, args=launch_command("mpiexec", 3))
    assert job.returncode == 0, job.output
    assert sorted(job.stdout.split()) == ["0=0/3", "1=1/3", "2=2/3"]


@pytest.mark.parametrize(("level", "ending"), [("multiple", "MPI.Finalize()"), ("single", "pass")])
def test_an_mpi_that_the_script_initialised_is_used(level, ending):
    source = f"""
        import time
        import mpi4py
        mpi4py.rc.thread_level = {level!r}
        from mpi4py import MPI
        from distrt import _transport as transport

        rank = MPI.COMM_WORLD.rank
        time.sleep(0.5 * rank)
        everyone = transport.world_group()
        descriptor = transport.CollectiveDescriptor("ranks")
        assert transport.current.gather_objects(everyone, descriptor, rank) == [0, 1]
        MPI.COMM_WORLD.Barrier()
        time.sleep(0.5 * rank)
        {ending}
    """
    job = run_job(source, 2)
    assert (job.returncode, job.output) == (0, "")


def test_a_bad_time_limit_is_an_error():
    job = run_job("import distrt", 1, env={"DISTRT_TIMEOUT": "soon"})
    assert job.returncode != 0
    assert "DISTRT_TIMEOUT must be a positive number of seconds, or inf, not 'soon'" in job.stderr
