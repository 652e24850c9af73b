"""The comparisons of `distrt doctor`, and what it makes of faults that are planted in a path."""

import functools
import json
import logging
import os
import re
import textwrap
from unittest import mock

import numpy as np
import psutil
import pytest

import distrt as flow
from distrt._backends.cpu import tuned as cpu_kernels
from distrt._backends.cuda import capture, compiler, cublaslt, cudnn, switches
from distrt._backends.plans import forget_plans
from distrt._graph.replay import numbers
from distrt._selfcheck import __main__ as program
from distrt._selfcheck.comparisons import COMPARISONS, NEEDS, ROUTES
from distrt._selfcheck.harness import Comparison, MismatchError
from distrt_launch import _doctor, _gpu_paths
from tests.cuda.modes import HAS_GPU
from tests.jobs import ROOT

on_the_standin = pytest.mark.skipif(HAS_GPU, reason="it plants faults in the stand-in")


def test_every_switch_has_a_comparison():
    assert {each.path for each in COMPARISONS} == {*switches.PATHS, "all"}


@pytest.fixture
def only_on(cuda, monkeypatch):
    """Turns all other paths off, and sets the rest as the doctor's processes do."""
    monkeypatch.setattr(cpu_kernels, "ENABLED", False)
    monkeypatch.setattr(switches.settings, "cudnn_tf32", False)

    def switch(*paths):
        monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join(set(switches.PATHS) - set(paths)))
        forget_plans()

    return switch


def launches_of(comparison):
    """Runs the comparison, and lists the tuned work that it launches."""
    launched = []

    def counted(function, self, *arguments, **keywords):
        launched.append(getattr(self, "name", getattr(self, "_problem", type(self))))
        return function(self, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patches:
        for owner, name in [
            (compiler.Launcher, "__call__"),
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
def test_a_comparison_passes_with_its_path_and_without(only_on, comparison):
    needs = NEEDS.get(comparison.path, ())
    only_on(comparison.path, *needs)
    with_it = launches_of(comparison)
    only_on(*needs if comparison.path != "all" else ())
    assert with_it != launches_of(comparison)


def named(name):
    return next(each for each in COMPARISONS if each.name == name)


@on_the_standin
@pytest.mark.nvidia
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("gate_with_odd_rows", "expf(", "exp2f("),
        ("gate_with_odd_rows", "if (i < count) row[", "if (i < count - 1) row["),
        ("written_out_rms_norm", "= row_reduce(", "= 1.1f * row_reduce("),
        ("written_out_rms_norm", "[item][i] += ", "[item][i] = "),
        ("written_out_softmax", "Max()(v", "Min()(v"),
        ("written_out_softmax", "+ item * blockDim.x * N;", ";"),
        ("rotary_embedding", "total = steps.offset;", "total = 0;"),
        ("rotary_embedding", "g.columns[1].start + first", "g.columns[1].start"),
    ],
    ids=["function", "ragged", "row sum", "column sum", "row max", "long row", "slice", "cat"],
)
def test_a_fault_in_a_generated_kernel_is_found(only_on, monkeypatch, name, right, wrong):
    generated = compiler.generated

    def with_the_fault(*arguments):
        kernel = generated(*arguments)
        source = kernel.source.replace(right, wrong) if kernel.name == "fused" else kernel.source
        return compiler.Launcher(source, kernel.name, kernel.switch)

    only_on("fusion", *NEEDS["fusion"])
    monkeypatch.setattr(compiler, "generated", with_the_fault)
    with pytest.raises(MismatchError):
        named(name).check(named(name).dtypes[-1])


@on_the_standin
def test_a_captured_step_with_an_old_learning_rate_is_found(only_on, monkeypatch):
    only_on("graphs")
    named("captured_step").check(flow.float32)
    fill = numbers._Table.fill
    monkeypatch.setattr(
        numbers._Table, "fill", lambda table, *new: table._held or fill(table, *new)
    )
    with pytest.raises(MismatchError):
        named("captured_step").check(flow.float32)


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


@on_the_standin
@pytest.mark.nvidia
@pytest.mark.parametrize("is_declined", [False, True])
def test_only_what_cudnn_declines_is_noted(only_on, monkeypatch, caplog, capsys, is_declined):
    caplog.set_level("INFO", "distrt")
    monkeypatch.setattr(logging.getLogger("distrt"), "handlers", [])
    if is_declined:
        monkeypatch.setattr(cudnn, "build_graph", mock.Mock(side_effect=RuntimeError("no engine")))
    only_on("convolution")
    assert program.main(["convolution", "--only", "strided_convolution in float32"]) == 0
    events = map(json.loads, capsys.readouterr().out.splitlines())
    notes = [text for kind, text in events if kind == "note"]
    assert caplog.records and len(notes) == 3 * is_declined
    assert all(re.fullmatch("cuDNN has declined .*conv_.*\n.*no engine", each) for each in notes)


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
        if not x.is_cuda or not fault():
            return x.detach()
        return comparisons.flow.tensor(x.detach().numpy() + 1, device=x.device)

    comparisons.COMPARISONS[:] = [each for each in comparisons.COMPARISONS if each.path != path]
    compares(path, (3,), dtypes=[comparisons.flow.float32])(planted)
    comparisons.NEEDS[path] = needs

{}
sys.exit(__main__.main())
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """Runs the doctor's check of some paths, after `setup` has run in each of its processes."""

    def run(paths, setup, off=""):
        script = tmp_path / "program.py"
        script.write_text(PROGRAM.format(textwrap.dedent(setup)))
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
        monkeypatch.setenv("DISTRT_CUDA_OFF", off)
        findings, report = _gpu_paths.Checker.findings, _doctor._Report()

        def of_paths(checker, chosen):
            return findings(checker, [path for path in chosen if path.name in paths])

        before = psutil.Process().children()
        with mock.patch.object(_gpu_paths.Checker, "findings", of_paths):
            _doctor._check_paths(report, True, [str(script)])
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
def test_a_fault_that_shows_only_beside_other_paths_is_traced_to_one_switch(doctor):
    setup = """
        plant("attention", lambda: is_on("matmul"), needs=["matmul"])
        plant("fusion", lambda: False, needs=["pointwise"])
        plant("all", lambda: is_on("fusion") and is_on("pointwise"), needs=["fusion", "pointwise"])
    """
    output = doctor(["attention", "all"], setup)
    assert re.search("PROBLEM attention .* with DISTRT_CUDA_OFF=matmul. PROBLEM all tog", output)
    assert output.endswith("export DISTRT_CUDA_OFF=matmul,fusion ")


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
        from distrt._backends.cuda import compiler

        read = compiler._read
        compiler._read = lambda file: read(file).replace("1 / sqrtf(", "1.01f / sqrtf(")
    """
    output = doctor(["norms"], setup)
    assert "PROBLEM norms layer_norm in float32: result 0 is wrong" in output
    assert output.endswith("export DISTRT_CUDA_OFF=norms ")


@on_the_standin
@pytest.mark.nvidia
def test_a_fault_in_a_route(doctor):
    setup = """
        import pytest

        from distrt._backends.cuda.nccl import Communicator
        from tests.nvidia_standins import nccl

        nccl.install(pytest.MonkeyPatch())
        add = Communicator.all_reduce
        Communicator.all_reduce = lambda self, array, out: add(self, array * 2, out)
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
