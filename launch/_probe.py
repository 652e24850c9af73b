"""Questions that load MPI or CUDA, and so are answered by a process of their own."""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from typing import Any

from ._errors import LaunchError

_LIMIT_SECONDS = 120


def ask(question: str) -> Any:
    """Run one of this module's questions in a new process and return the answer."""
    command = [sys.executable, "-P", "-m", __name__, question]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise LaunchError(f"no answer within {_LIMIT_SECONDS} s") from None
    if done.returncode != 0:
        raise LaunchError(done.stderr.strip() or f"the check ended with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def _mpi() -> dict[str, Any]:
    import mpi4py
    import psutil

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    mapped = psutil.Process().memory_maps() if sys.platform == "linux" else []
    stems = ("libmpi.", "libmpich.", "libmpi_abi.")
    paths = [area.path for area in mapped if os.path.basename(area.path).startswith(stems)]
    return {
        "vendor": vendor,
        "version": ".".join(map(str, version)),
        "path": paths[0] if paths else None,
    }


def _mpi_reads_gpu() -> bool:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    if query is None:
        return False
    MPI.Init()  # the answer can depend on what MPI finds as it starts
    answer = bool(query())
    MPI.Finalize()
    return answer


def _gpus() -> int:
    """The devices that the driver shows, which heeds CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def _cupy() -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    import cupy

    if _gpus():
        int((cupy.arange(3) + 1).sum())  # compiling a kernel needs NVRTC and the CUDA headers
    return cupy.__version__


def _nccl() -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    from cupy.cuda import nccl

    return str(nccl.get_version()) if nccl.available else None


def _cudnn() -> str | None:
    if importlib.util.find_spec("cudnn") is None:
        return None
    import cudnn

    return str(cudnn.backend_version())


_QUESTIONS = {
    "mpi": _mpi,
    "mpi_reads_gpu": _mpi_reads_gpu,
    "gpus": _gpus,
    "cupy": _cupy,
    "nccl": _nccl,
    "cudnn": _cudnn,
}

if __name__ == "__main__":
    try:
        print(json.dumps(_QUESTIONS[sys.argv[1]]()))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
