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


def failing(method, call, on_rank_1):
    """A script in which `method` of NCCL blocks. On rank 1 it may raise, which is caught."""
    return f"""
import time

def connect(*arguments):
    if {on_rank_1} and flow.env.get_rank() == 1:
        raise nccl.NcclError(2)
    time.sleep(600)

nccl.NcclCommunicator.{method} = connect
try:
    {call}
except nccl.NcclError:
    time.sleep(600)
"""


GATHER = """(
    flow.ones({}, placement=flow.placement.all("cuda"), sbp=flow.sbp.split(0))
).to_global(sbp=flow.sbp.broadcast)"""


@on_the_standin
@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("allReduce", "flow.comm.all_reduce(x)"),
        ("broadcast", "flow.comm.broadcast(x, 0)"),
        ("allGather", GATHER.format(2)),
        ("reduceScatter", "flow.comm.reduce_scatter(x, [x, x])"),
        ("_send_and_receive", GATHER.format(3)),
    ],
    ids=["all-reduce", "broadcast", "all-gather", "reduce-scatter", "send and receive"],
)
def test_a_first_use_that_fails_on_one_rank_ends_the_others_wait(method, call):
    done = job(failing(method, call, on_rank_1=True))
    assert done.returncode == 1
    assert "NCCL failed on rank 1: NCCL_ERROR_SYSTEM_ERROR" in done.stderr
    assert "rank 0: waits in a call of NCCL" in done.stderr


@on_the_standin
def test_a_call_that_blocks_on_every_rank_times_out():
    done = job(failing("allReduce", "flow.comm.all_reduce(x)", on_rank_1=False), DISTRT_TIMEOUT="2")
    assert done.returncode == 1
    assert "timed out" in done.stderr and "waits in a call of NCCL" in done.stderr


@on_the_standin
def test_a_start_that_fails_on_one_rank_times_out_with_the_reason():
    source = failing("__init__", "flow.comm.all_reduce(flow.ones(1).cuda())", on_rank_1=True)
    done = run_job(STANDINS + source, 2, env=ONLY_NCCL | {"DISTRT_TIMEOUT": "3"})
    assert done.returncode == 1
    assert "rank 0: waits in the start of NCCL" in done.stderr
    assert "NCCL_ERROR_SYSTEM_ERROR on rank 1" in done.stderr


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
