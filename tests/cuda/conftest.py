"""The `cuda` fixture: a real GPU if there is one, and otherwise the stand-in for CuPy."""

import sys

import pytest

import distrt as flow
from distrt._backends import cuda as backend
from tests import cupy_standin


def _forget_gpus():
    backend._discover.cache_clear()
    backend.cuda_backend.cache_clear()


@pytest.fixture(params=["gpu" if flow.cuda.is_available() else "stand-in"])
def cuda(request, monkeypatch):
    """The module that serves as CuPy. The test's name ends in which one that is."""
    if request.param == "gpu":
        yield sys.modules["cupy"]
        return
    for name, module in cupy_standin.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    _forget_gpus()
    yield cupy_standin.MODULES["cupy"]
    _forget_gpus()
