"""Shortening the time for which OpenBLAS's idle threads spin."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import os
import numpy as np
import threadpoolctl
from distrt._backends.cpu.openblas import shorten_blas_spinning

ones = np.ones((300, 300))
ones @ ones
shorten_blas_spinning()
assert (ones @ ones == 300).all()
for blas in threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers:
    if hasattr(blas.dynlib, "openblas_thread_timeout"):
        print(blas.dynlib.openblas_thread_timeout(), os.environ.get("OPENBLAS_THREAD_TIMEOUT"))
"""


@pytest.mark.parametrize(("chosen", "expected"), [(None, "19 None"), ("25", "25 25")])
def test_the_timeout_is_shortened_unless_the_user_chose_one(chosen, expected):
    environment = {k: v for k, v in os.environ.items() if k != "OPENBLAS_THREAD_TIMEOUT"}
    environment |= {"OPENBLAS_THREAD_TIMEOUT": chosen} if chosen else {}
    command = [sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    if not output:
        pytest.skip("NumPy's BLAS is not an OpenBLAS that tells its timeout")
    assert output.strip() == expected
