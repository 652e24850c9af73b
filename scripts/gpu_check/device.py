"""Chooses what a stage computes on: a GPU, or with --stand-ins the tests' stand-ins for one."""

from __future__ import annotations

import os
import sys
from typing import Any

USES_STAND_INS = bool(os.environ.get("GPU_CHECK_STAND_INS"))


def cupy() -> Any:
    """CuPy. Exits without a GPU, since the tests and the demo would quietly do without one."""
    import distrt as flow

    if USES_STAND_INS:
        import pytest

        from tests import cupy_standin
        from tests.cuda import conftest

        print("On stand-ins, not on a GPU.")
        sys.modules.update(cupy_standin.MODULES)
        conftest._forget_gpus()
        conftest._install_libraries(pytest.MonkeyPatch())
    try:
        flow.cuda.current_device()
    except RuntimeError as error:
        sys.exit(str(error))
    return sys.modules["cupy"]
