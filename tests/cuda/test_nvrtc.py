"""Every kernel compiles with the real NVRTC, for an A100 and an H100, as CuPy would ask it to."""

import importlib
import pkgutil
import re

import pytest

from distrt._backends import cuda
from distrt._backends.cuda import compiler
from tests.cuda.nvrtc import problem

pytestmark = pytest.mark.nvidia

MODULES = [found.name for found in pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")]
_KERNEL = re.compile(r"__global__\s+(?:void\s+|__launch_bounds__\(.*?\)\s+)+(\w+)\s*\(")


def _samples():
    modules = map(importlib.import_module, MODULES)
    found = [each for module in modules for each in getattr(module, "sample_launchers", list)()]
    return list(dict.fromkeys(found))


def test_every_kernel_has_a_sample_launcher():
    samples = _samples()
    for file in compiler.SOURCES.glob("*.cu*"):
        text = file.read_text()
        names = _KERNEL.findall(text)
        assert len(names) == text.count("__global__"), file.name
        for name in names:
            having = [each for each in samples if each.name.partition("<")[0] == name]
            assert any(name in _KERNEL.findall(each.source) for each in having), (file.name, name)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("switch", sorted({each.switch for each in _samples()}))
def test_kernels_compile_without_spills(switch, architecture):
    launchers = [each for each in _samples() if each.switch == switch]
    problems = [problem(launcher, architecture) for launcher in launchers]
    report = "\n".join(filter(None, problems))
    assert not report, report


def test_errors_and_spills_are_noticed():
    assert "oops" in problem(compiler.generated("__global__ void f() { oops; }", "f"), "sm_90")
    crowded = """__global__ void __launch_bounds__(1024, 2) f(volatile float* x) {
        float held[64];
        for (int i = 0; i < 64; ++i) held[i] = x[i];
        for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    assert "spills" in problem(compiler.generated(crowded, "f"), "sm_90")
