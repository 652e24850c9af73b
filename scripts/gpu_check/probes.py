"""`probes.py NAME` tries one thing that the back end relies on, as directly as it can."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

from gpu_check import device

_NEEDED = ("numpy", "ml_dtypes", "mpi4py", "numba", "psutil", "rich", "safetensors")
_NEEDED += ("threadpoolctl", "xxhash", "pytest", "torch", "cupy", "cudnn")
_PACKAGES = ("cupy", "cuda", "nvidia", "mpi", "openmpi", "numpy", "ml_dtypes", "ml-dtypes", "torch")


def environment() -> None:
    names = {each.name: each.version for each in metadata.distributions() if each.name}
    print(", ".join(f"{n} {names[n]}" for n in sorted(names) if n.lower().startswith(_PACKAGES)))
    print({name: value for name, value in os.environ.items() if name.startswith("DISTRT_")})
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi"], timeout=20)
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        print(f"Missing: {', '.join(missing)}. See --download in scripts/gpu-check.sh --help.")

    from distrt_launch import _mpi

    library = _mpi.find_library()
    print(library, _mpi.find_mpiexec(library))
    xp = device.cupy()
    import distrt as flow
    from distrt._backends.cuda import cublaslt

    print("GPUs:", flow.cuda.device_count(), "cuDNN:", flow.backends.cudnn.version())
    print("cuBLASLt:", cublaslt.open_library().cublasLtGetVersion())
    if not device.USES_STAND_INS:
        from cupy.cuda import nccl

        runtime = xp.cuda.runtime
        print("Driver:", runtime.driverGetVersion(), "runtime:", runtime.runtimeGetVersion())
        print("NCCL:", nccl.get_version() if nccl.available else None)
    assert flow.backends.cudnn.is_available(), "cuDNN cannot be loaded"
    assert not missing, missing


def cupy() -> None:
    import ml_dtypes

    import distrt as flow

    xp = device.cupy()
    assert (xp.arange(5) * 2).tolist() == [0, 2, 4, 6, 8]
    ones = xp.ones(1000, "float32").astype(ml_dtypes.bfloat16)
    print("bfloat16 times a Python float:", (ones * 0.5).dtype)
    print("The sum of 1000 bfloat16 ones:", ones.sum().astype("float32").get())
    for dtype in (flow.float32, flow.float16, flow.bfloat16):
        found = (flow.tensor([-1.0, 2.0], device="cuda").to(dtype).relu() + 1).tolist()
        assert found == [1, 3], (dtype, found)


def replays(xp: Any, source: Any, work: Callable[[], Any]) -> None:
    """Captures `work`, which is linear in `source`, with a private pool, and replays it."""
    import numpy as np

    expected = work().get()
    pool, stream = xp.cuda.MemoryPool(), xp.cuda.Stream(non_blocking=True)
    with stream, xp.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        result = work()
        graph = stream.end_capture()
    for factor in (2, 4):
        source *= 2
        bystanders = [xp.full(result.shape, 7, result.dtype) for _ in range(8)]
        graph.launch()
        np.testing.assert_allclose(result.get(), factor * expected, rtol=1e-3, atol=1e-3)
        assert all((each.get() == 7).all() for each in bystanders), "a replay wrote elsewhere"
    print(f"Two replays were right. The private pool holds {pool.total_bytes()} bytes.")


def capture() -> None:
    xp = device.cupy()
    source = xp.arange(4096, dtype="float32")
    replays(xp, source, lambda: (source * 3 - source) * 5)


def _linear(xp: Any, dtype: str, has_bias: bool) -> tuple[Any, ...]:
    """A plan for `x @ weight.T + bias`, its operands on the GPU, and the exact product."""
    import numpy as np

    from distrt._backends.cuda import cublaslt
    from distrt._backends.cuda.cublaslt import Operand, Problem

    random = np.random.default_rng(0)
    hosted = [(random.integers(-4, 5, s) / 4).astype(dtype) for s in [(24, 16), (40, 16), 40]]
    x, weight, bias = (each.astype("float64") for each in hosted)
    problem = Problem(dtype, 1, 40, 24, 16, Operand(True, 16, 0), Operand(False, 16, 0), has_bias)
    library = cublaslt.library(0)
    plan = library and library.plan(problem)
    assert plan, f"no algorithm for {problem}"
    return plan, [xp.asarray(each) for each in hosted], x @ weight.T + bias * has_bias


def _launch(xp: Any, plan: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    out, added = xp.empty((24, 40), x.dtype), 0 if bias is None else bias.data.ptr
    assert plan.launch(xp, weight.data.ptr, x.data.ptr, out.data.ptr, added, False), "declined"
    return out


def cublaslt() -> None:
    import numpy as np

    xp = device.cupy()
    for dtype in ("float32", "float64", "float16", "bfloat16"):
        plan, (x, weight, _), expected = _linear(xp, dtype, has_bias=False)
        found = _launch(xp, plan, x, weight).get().astype("float64")
        np.testing.assert_allclose(found, expected, rtol=2**-8, err_msg=dtype)
        print(f"{dtype}: the order of operands is right; workspace {plan.workspace_bytes} bytes")


def cublaslt_epilogues() -> None:
    import numpy as np

    from distrt._backends.cuda import cublaslt as binding

    xp = device.cupy()
    for dtype in ("bfloat16", "float16", "float32"):
        plan, operands, expected = _linear(xp, dtype, has_bias=True)
        found = _launch(xp, plan, *operands).get().astype("float64")
        np.testing.assert_allclose(found, expected, rtol=2**-8, err_msg=dtype)
        print(f"{dtype}: the bias is right")
    if device.USES_STAND_INS:
        return
    # distrt does not use CUBLASLT_EPILOGUE_GELU_BIAS, so the result is only informative.
    plan.operation.set(binding.CUBLASLT_MATMUL_DESC_EPILOGUE, ctypes.c_uint32(36))
    if plan.choose(binding.library(0)._handle):
        inner = np.sqrt(2 / np.pi) * (expected + 0.044715 * expected**3)
        error = np.abs(_launch(xp, plan, *operands).get() - expected / 2 * (1 + np.tanh(inner)))
        print(f"GELU is {error.max():.1e} from the tanh form, which is 5e-4 from the exact one")


def cublaslt_in_capture() -> None:
    xp = device.cupy()
    plan, (x, weight, _), _ = _linear(xp, "float16", has_bias=False)
    replays(xp, x, lambda: _launch(xp, plan, x, weight))


def two_ranks() -> None:
    import distrt as flow
    from distrt import _transport as transport
    from distrt._backends.cuda import cuda_backend

    device.cupy()
    route = transport.current.route_name(transport.world_group(), cuda_backend(None))
    print(f"Rank {flow.env.get_rank()} has GPU {flow.cuda.current_device()}. The route is {route}.")
    for count in (1, 3_000_001):
        addend = flow.full((count,), flow.env.get_rank() + 1.0, device="cuda")
        partial = addend.to_global(flow.placement.all("cuda"), flow.sbp.partial_sum)
        assert (partial.to_global(sbp=flow.sbp.broadcast).to_local().cpu().numpy() == 3).all()


def launch_overhead() -> None:
    import distrt as flow

    xp = device.cupy()
    array, tensor = xp.ones(64, "float32"), flow.ones(64, 64, device="cuda")
    calls = {
        "CuPy's empty": lambda: xp.empty(64, "float32"),
        "CuPy's add": lambda: array + array,
        "distrt's add": lambda: tensor + tensor,
        "distrt's linear": lambda: flow.nn.functional.linear(tensor, tensor),
    }
    if not device.USES_STAND_INS:
        empty = xp.RawKernel('extern "C" __global__ void empty(float*) {}', "empty")
        calls["an empty RawKernel"] = lambda: empty((1,), (1,), (array,))
    count = 2 if device.USES_STAND_INS else 2000
    for name, call in calls.items():
        call()
        flow.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        flow.cuda.synchronize()
        print(f"{name}: {(time.perf_counter() - start) / count * 1e6:.1f} us per call")


if __name__ == "__main__":
    if sys.argv[1].startswith("cudnn_"):
        getattr(importlib.import_module("gpu_check.cudnn_probes"), sys.argv[1])()
    else:
        globals()[sys.argv[1]]()
