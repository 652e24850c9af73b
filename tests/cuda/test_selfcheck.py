"""The comparisons of `distrt doctor`, and what it makes of faults that are planted in a path."""

import functools
import os
import re
import textwrap
from unittest import mock

import numpy as np
import psutil
import pytest

import distrt as flow
from distrt._backends.cpu import tuned as cpu_kernels
from distrt._backends.cuda import capture, compiling, cublaslt, cudnn, switches
from distrt._backends.plans import forget_plans
from distrt._selfcheck.comparing import Comparison, MismatchError
from distrt._selfcheck.comparisons import COMPARISONS, ROUTES
from distrt_launch import _doctor, _gpu_paths
from tests.cuda.modes import HAS_GPU
from tests.jobs import ROOT

on_the_standin = pytest.mark.skipif(HAS_GPU, reason="it plants faults in the stand-in")


def test_every_switch_has_a_comparison():
    assert {each.path for each in COMPARISONS} == {*switches.PATHS, "all"}


def test_a_path_needs_only_paths_that_have_fewer_needs():
    """The doctor judges failures in that order."""
    needs = {each.path: set() for each in COMPARISONS}
    for each in COMPARISONS:
        needs[each.path].update(each.needs)
    assert all(len(needs[other]) < len(own) for own in needs.values() for other in own)


def launches_of(comparison, on, monkeypatch):
    """Runs the comparison with only these paths on, and lists the tuned work that it launches."""
    monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join(set(switches.PATHS) - set(on)))
    forget_plans()
    launched = []

    def counted(function, self, *arguments, **keywords):
        launched.append(getattr(self, "name", type(self)))
        return function(self, *arguments, **keywords)

    with monkeypatch.context() as patches:
        for owner, name in [
            (compiling.Launcher, "__call__"),
            (cublaslt.Plan, "launch"),
            (cudnn._Plan, "_execute"),
            (capture._Graph, "launch"),
        ]:
            call = functools.partial(counted, getattr(owner, name))
            patches.setattr(owner, name, functools.partialmethod(call))
        comparison.check(comparison.dtypes[-1])
    return launched


@pytest.mark.nvidia
@pytest.mark.parametrize(
    "comparison", [each for each in COMPARISONS if each.path not in ROUTES], ids=lambda c: c.name
)
def test_a_comparison_passes_and_uses_its_path(cuda, monkeypatch, comparison):
    monkeypatch.setattr(cpu_kernels, "ENABLED", False)
    monkeypatch.setattr(switches.settings, "cudnn_tf32", False)
    needs = () if comparison.path == "all" else comparison.needs
    with_it = launches_of(comparison, [comparison.path, *comparison.needs], monkeypatch)
    assert with_it != launches_of(comparison, needs, monkeypatch)


def on_the_gpu(x, factor):
    return x * flow.tensor(factor, dtype=x.dtype, device=x.device) if x.is_cuda else x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: on_the_gpu(x, [1, 1.01, 1]), r"result 0 is wrong in 2 of 6 places. At \[0, 1\]"),
        (lambda x: on_the_gpu(x, [1, 1, np.nan]), "the GPU has nan"),
        (lambda x: x + on_the_gpu(x - x.detach(), 2), "the gradient of input 0 is wrong"),
        (lambda x: x.detach() if x.is_cuda else x * 1, "the gradient of input 0 is missing"),
        (lambda x: x[:1] if x.is_cuda else x * 1, "does not have the shape"),
    ],
)
def test_what_counts_as_a_mismatch(cuda, function, message):
    with pytest.raises(MismatchError, match=message):
        Comparison(function, "pointwise", [(2, 3)]).check(flow.float32)


def test_a_graph_that_replays_old_values_is_a_mismatch(cuda, monkeypatch):
    launch, launched = capture._Graph.launch, set()

    def only_once(graph):
        if graph not in launched:
            launched.add(graph)
            launch(graph)

    comparison = Comparison(flow.tanh, "graphs", [(2, 3)], as_graph=True)
    comparison.check(flow.float32)
    monkeypatch.setattr(capture._Graph, "launch", only_once)
    with pytest.raises(MismatchError, match="in call 3 of the Graph"):
        comparison.check(flow.float32)


# The doctor, with its processes

PROGRAM = """
import ctypes, os, signal, sys, time, warnings
from pathlib import Path

from tests import cupy_standin

sys.modules.update(cupy_standin.MODULES)
from distrt._backends.cuda.switches import is_on
from distrt._selfcheck import __main__, comparisons
from distrt._selfcheck.comparisons import compares


def plant(path, fault, needs=()):
    '''The only comparison of a path. It needs no compiler, and calls `fault` on the GPU.'''

    def planted(x):
        return x.detach() if not x.is_cuda or not fault() else x.detach() + 1

    comparisons.COMPARISONS[:] = [each for each in comparisons.COMPARISONS if each.path != path]
    compares(path, (3,), dtypes=[comparisons.flow.float32], needs=needs)(planted)

{}
sys.exit(__main__.main())
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the doctor's check of some paths, after `setup` has run in each of its processes."""

    def run(paths, setup, off=""):
        program = tmp_path / "program.py"
        program.write_text(PROGRAM.format(textwrap.dedent(setup)))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
        monkeypatch.setenv("DISTRT_CUDA_OFF", off)
        findings, report = _gpu_paths.Checker.findings, _doctor._Report()

        def of_paths(checker, chosen):
            return findings(checker, [path for path in chosen if path.name in paths])

        before = psutil.Process().children()
        with mock.patch.object(_gpu_paths.Checker, "findings", of_paths):
            _doctor._check_paths(report, True, [str(program)])
        assert psutil.Process().children() == before
        output = re.sub(r"\s+", " ", capsys.readouterr().out)
        assert bool(report.problems) == ("PROBLEM" in output)
        return output

    return run


@on_the_standin
def test_wrong_values_are_blamed_on_their_path_and_not_on_those_that_need_it(doctor):
    setup = """
        plant("pointwise", lambda: is_on("pointwise"))
        plant("fusion", lambda: is_on("pointwise"), needs=["pointwise"])
        plant("norms", lambda: is_on("pointwise"))
    """
    output = doctor(["pointwise", "fusion", "norms", "pools"], setup, off="pools")
    assert "PROBLEM pointwise planted in float32: result 0 is wrong in 3 of 3 places" in output
    assert "ok fusion agrees with the CPU in 1 comparison, with pointwise off" in output
    assert "ok norms agrees" in output and "ok pools turned off" in output
    assert output.endswith("export DISTRT_CUDA_OFF=pools,pointwise ")


@on_the_standin
def test_the_doctor_survives_a_crash_and_a_hang(doctor, monkeypatch):
    setup = """
        def hang():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            Path("hanging").touch()
            time.sleep(600)

        plant("norms", lambda: is_on("norms") and ctypes.string_at(1))
        plant("pools", lambda: is_on("pools") and hang())
    """
    poll = _gpu_paths._Process.poll

    def with_no_patience_for_the_hang(process):
        if "pools" in process._process.args and os.path.exists("hanging"):
            os.remove("hanging")
            poll(process)
            process._deadline = 0
        return poll(process)

    monkeypatch.setattr(_gpu_paths._Process, "poll", with_no_patience_for_the_hang)
    monkeypatch.setattr(_gpu_paths, "_SECONDS_TO_END", 0.5)
    output = doctor(["norms", "pools"], setup)
    assert "PROBLEM norms planted in float32: the process crashed (Segmentation fault)" in output
    assert "PROBLEM pools planted in float32: the process hung" in output
    assert output.endswith("export DISTRT_CUDA_OFF=norms,pools ")


@on_the_standin
def test_no_switch_is_advised_that_would_not_help(doctor):
    setup = """
        def busy_once():
            if not Path("tried").exists():
                Path("tried").touch()
                raise RuntimeError("the GPU is busy")

        plant("norms", lambda: True)
        plant("pools", busy_once)
        plant("convolution", lambda: warnings.warn("cuDNN cannot be used"))
    """
    output = doctor(["norms", "pools", "convolution"], setup)
    assert re.search("PROBLEM norms [^;]* It fails with DISTRT_CUDA_OFF=norms too", output)
    assert re.search("warning pools passed when it had the GPU to itself.* is busy", output)
    assert re.search("warning convolution .* slower path: cuDNN cannot be used", output)
    assert "export" not in output


def test_a_misspelt_switch_is_a_problem(doctor):
    assert "PROBLEM tuned paths ValueError: DISTRT_CUDA_OFF: there is no" in doctor([], "", "norm")


@on_the_standin
@pytest.mark.nvidia
def test_a_fault_in_a_kernels_source(doctor):
    setup = """
        from distrt._backends.cuda import compiling

        read = compiling._read
        compiling._read = lambda file: read(file).replace("1 / sqrtf(", "1.01f / sqrtf(")
    """
    output = doctor(["norms"], setup)
    assert "PROBLEM norms layer_norm in float32: result 0 is wrong" in output
    assert output.endswith("export DISTRT_CUDA_OFF=norms ")


@on_the_standin
@pytest.mark.nvidia
def test_a_fault_in_a_route(doctor):
    setup = """
        import pytest

        from distrt._transport import gpu_routes
        from tests.nvidia_standins import nccl

        nccl.install(pytest.MonkeyPatch())
        add = gpu_routes.NcclRoute.all_reduce
        gpu_routes.NcclRoute.all_reduce = lambda *operands: add(*operands) * 2
    """
    output = doctor(ROUTES, setup)
    assert "PROBLEM nccl transfers in float32: result 0 is wrong" in output
    assert "ok pinned agrees" in output and "ok cuda_aware_mpi two ranks on this host" in output
    assert output.endswith("export DISTRT_CUDA_OFF=nccl ")


@pytest.mark.parametrize(("gpus", "mpi_works"), [(0, True), (1, True), (1, False)])
def test_the_paths_are_checked_if_there_is_a_gpu(monkeypatch, gpus, mpi_works):
    answers = {"mpi": mpi_works, "cuda": gpus, "two_ranks": True, "route": None, "paths": None}
    for name, answer in answers.items():
        monkeypatch.setattr(_doctor, f"_check_{name}", mock.Mock(return_value=answer))
    assert _doctor.main([]) == 0
    assert _doctor._check_paths.mock_calls == [mock.call(mock.ANY, mpi_works)] * gpus
