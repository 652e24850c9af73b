"""The `cuda` fixture: a real GPU if there is one, and otherwise the stand-in for CuPy."""

import importlib
import os
import pkgutil
import sys
from pathlib import Path

import pytest

from distrt._backends.cuda import gpus
from distrt._backends.cuda.tuned import FAMILIES
from distrt._backends.plans import forget_plans
from distrt._transport.collectives import gpu_routes
from tests import cupy_standin
from tests.cuda.modes import EVERY_PATH, HAS_GPU, missing_tools

#: The paths that need a compiler or one of NVIDIA's libraries.
NVIDIA_PATHS = (*FAMILIES, "fusion", "nccl")


def pytest_collection_modifyitems(config, items):
    if EVERY_PATH and not HAS_GPU and (missing := missing_tools()):
        raise pytest.UsageError(
            f"DISTRT_TEST_NVIDIA=1 needs {', '.join(missing)}. Install g++ and the `nvidia` extra."
        )
    if not EVERY_PATH:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("nvidia")])
        items[:] = [item for item in items if not item.get_closest_marker("nvidia")]


def _forget_gpus():
    gpus.forget_gpus()
    # Plans hold a GPU and the libraries' stand-ins, and were made under a test's own switches.
    forget_plans()
    # Each test has new back ends, whose pinned buffers would add up to gigabytes.
    gpu_routes._buffers.cache_clear()


def _install_libraries(monkeypatch):
    for found in pkgutil.iter_modules([str(Path(__file__).parents[1] / "nvidia_standins")]):
        module = importlib.import_module(f"tests.nvidia_standins.{found.name}")
        if hasattr(module, "install"):
            module.install(monkeypatch)


@pytest.fixture(params=["gpu" if HAS_GPU else "stand-in"])
def cuda(request, monkeypatch):
    """The module that serves as CuPy. The test's name ends in which one that is."""
    if request.param == "gpu":
        yield sys.modules["cupy"]
        forget_plans()
        return
    for name, module in cupy_standin.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    _forget_gpus()
    if EVERY_PATH:
        _install_libraries(monkeypatch)
    else:
        off = [*NVIDIA_PATHS, os.environ.get("DISTRT_CUDA_OFF", "")]
        monkeypatch.setenv("DISTRT_CUDA_OFF", ",".join(off))
    yield cupy_standin.MODULES["cupy"]
    _forget_gpus()
