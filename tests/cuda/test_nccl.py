"""The stand-in for NCCL against the real one, and the ways in which a job with NCCL ends."""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

from tests.cuda.modes import HAS_GPU
from tests.jobs import ROOT, run_job
from tests.nvidia_standins import nccl

pytestmark = pytest.mark.nvidia
on_the_standin = pytest.mark.skipif(HAS_GPU, reason="it needs the stand-in's faults")

STANDINS = """
import sys

import pytest

from tests import cupy_standin
from tests.cupy_standin import devices
from tests.nvidia_standins import nccl

sys.modules.update(cupy_standin.MODULES)
import distrt as flow

nccl.install(pytest.MonkeyPatch())
"""
PRELUDE = """
rank = flow.env.get_rank()
x = flow.tensor([1.0], device="cuda")
flow.comm.all_reduce(x)
assert nccl.calls
nccl.NcclCommunicator.abort = lambda self: print("aborted")


def stick():
    cupy_standin.MODULES["cupy"].cuda.Event.done = False
"""
ONLY_NCCL = {"DISTRT_CUDA_OFF": "pointwise,reductions,multi_tensor", "DISTRT_TIMEOUT": "inf"}


def job(source, **env):
    return run_job(STANDINS + PRELUDE + textwrap.dedent(source), 2, env=ONLY_NCCL | env)


def test_names_parameters_and_constants_are_cupys():
    real = pytest.importorskip("cupy.cuda.nccl")
    if not real.available:
        pytest.skip("NCCL is not installed")
    for name, value in vars(nccl.build()).items():
        if name.startswith("NCCL_"):
            assert getattr(real, name) == value
        elif not name.startswith("_"):
            assert hasattr(real, name)
    for name, method in vars(nccl.NcclCommunicator).items():
        if not name.startswith("_"):
            signature = getattr(real.NcclCommunicator, name).__doc__.splitlines()[0]
            code = method.__code__
            assert re.findall(r"(\w+)[,)]", signature) == [*code.co_varnames[: code.co_argcount]]
    assert "(int ndev, bytes commId, int rank" in real.NcclCommunicator.__doc__


def test_constants_are_those_of_the_header():
    folders = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", [])
    headers = [path for folder in folders for path in Path(folder).glob("nccl/include/nccl.h")]
    if not headers:
        pytest.skip("NCCL's wheel is not installed")
    found = dict(re.findall(r"\bnccl(\w+)\s*=\s*(\d+)", headers[0].read_text()))
    for name, value in vars(nccl.build()).items():
        if name.startswith("NCCL_"):
            assert int(found[name[5:].capitalize()]) == value


@on_the_standin
def test_the_standin_refuses_what_nccl_does_and_a_job_ends_by_closing_it():
    done = job(
        """
        from mpi4py import MPI

        def make():
            return nccl.NcclCommunicator(2, MPI.COMM_WORLD.bcast(nccl.get_unique_id()), rank)

        both, pointer = [make(), make()], x._data.data.ptr
        with devices.Device(0), pytest.raises(nccl.NcclError, match="INVALID_USAGE"):
            make()
        for comm, count in [(both[rank], 4), (both[0], 1 + rank)]:
            with pytest.raises(AssertionError, match="different NCCL calls"):
                comm.allReduce(pointer, pointer, count, nccl.NCCL_UINT8, nccl.NCCL_SUM, 0)
        """
    )
    assert (done.returncode, done.stdout.count("aborted")) == (0, 2), done.output


@on_the_standin
@pytest.mark.parametrize("wait", ["x.item()", "flow.cuda.synchronize()", "sys.exit()"])
def test_a_wait_for_a_gpu_that_is_stuck_in_nccl_ends(wait):
    done = job(f"if rank == 0:\n    stick()\n    {wait}", DISTRT_TIMEOUT="2")
    assert done.returncode == 1 and "waits in a transfer on the GPU (NCCL)" in done.stderr


@on_the_standin
def test_a_lost_peer_is_an_error_in_the_wait():
    done = job(
        """
        def lose(self):
            raise nccl.NcclError(6)

        stick()
        nccl.NcclCommunicator.check_async_error = lose
        x.item()
        """
    )
    assert done.returncode == 1 and "NCCL_ERROR_REMOTE_ERROR" in done.stderr


@on_the_standin
@pytest.mark.parametrize("off", ["", "nccl"])
def test_a_kernel_that_fails_is_an_error_and_not_an_endless_wait(off):
    """CuPy's `Event.done` is then false for ever, and only the query's status tells."""
    done = job(
        f"""
        import os
        from distrt._transport.collectives import routing

        os.environ["DISTRT_CUDA_OFF"] += ",{off}"
        routing.capabilities_of.cache_clear()
        if rank == 0:
            stick()
            sys.modules["cupy"].cuda.runtime.eventQuery = lambda event: 700
        flow.comm.all_reduce(x)
        x.item()
        """,
        DISTRT_TIMEOUT="20",
    )
    assert done.returncode == 1 and "cudaErrorIllegalAddress" in done.stderr, done.output


@on_the_standin
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("sys.exit(7)", 7)])
def test_a_rank_that_fails_does_not_wait_for_its_gpu(ending, status):
    done = job(f"stick()\nif rank == 0:\n    {ending}\nx.item()")
    assert done.returncode == status, done.output


@on_the_standin
@pytest.mark.parametrize(("off", "words"), [("", "through NCCL"), ("nccl", "through pinned")])
def test_the_doctor_names_the_route_that_a_job_took(monkeypatch, capsys, off, words):
    from distrt_launch import _doctor

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("DISTRT_CUDA_OFF", f"{ONLY_NCCL['DISTRT_CUDA_OFF']},{off}")
    monkeypatch.setattr(_doctor, "_TWO_RANKS", STANDINS + _doctor._TWO_RANKS)
    _doctor._check_route(_doctor._Report(), 2)
    assert words in capsys.readouterr().out
