"""Queries about the MPI and CUDA installation. Each loads a library, so it runs in a subprocess."""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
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


def _version(number: int) -> str:
    """Format a version number of cuBLAS, cuDNN 9 or NCCL, such as 91900, as "9.19.0"."""
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _library(name: str) -> ctypes.CDLL | None:
    """One of NVIDIA's libraries, found as distrt finds it: by a package that comes with CuPy."""
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")
    except ModuleNotFoundError:
        return None
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


def _library_version(name: str, function: str) -> str | None:
    if (library := _library(name)) is None:
        return None
    get_version = getattr(library, function)
    get_version.restype = ctypes.c_size_t
    return _version(get_version())


def _nccl() -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    from cupy.cuda import nccl

    return _version(nccl.get_version()) if nccl.available else None


def _cudnn_frontend() -> str | None:
    if importlib.util.find_spec("cudnn") is None:
        return None
    has_cudnn = _library("cudnn") is not None
    import cudnn

    if has_cudnn:
        cudnn.backend_version()  # importing it does not show that it can reach the library
    return cudnn.__version__


_QUESTIONS: dict[str, Callable[[], Any]] = {
    "mpi": _mpi,
    "mpi_reads_gpu": _mpi_reads_gpu,
    "gpus": _gpus,
    "cupy": _cupy,
    "nccl": _nccl,
    "cublaslt": lambda: _library_version("cublasLt", "cublasLtGetVersion"),
    "cudnn": lambda: _library_version("cudnn", "cudnnGetVersion"),
    "cudnn_frontend": _cudnn_frontend,
}

if __name__ == "__main__":
    try:
        print(json.dumps(_QUESTIONS[sys.argv[1]]()))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
