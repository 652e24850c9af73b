"""Counting the GPUs, choosing one, and waiting for it."""

from __future__ import annotations

import gc
import operator
from typing import TypeAlias

from distrt._backends.cuda import CudaBackend, cuda_backend, gpu_count, gpus
from distrt._core.random import default_generator
from distrt._core.tensor import Tensor
from distrt._layout.device import Device

GpuLike: TypeAlias = Device | str | int | None


def backend_named(op: str, device: GpuLike) -> CudaBackend:
    """Return the back end of the GPU `device`. None and "cuda" mean the current GPU."""
    if not isinstance(device, Device | str | None):
        device = operator.index(device)
    target = Device("cuda" if device is None else device)
    if target.type != "cuda":
        raise ValueError(f"{op}: {device!r} is not a GPU.")
    return cuda_backend(gpus.selection.index if target.index is None else target.index)


def is_available() -> bool:
    """Whether CuPy is installed and finds a GPU.

    >>> flow.ones(2, device="cuda" if flow.cuda.is_available() else "cpu").tolist()
    [1.0, 1.0]
    """
    return gpu_count() > 0


def device_count() -> int:
    """The number of GPUs that this process can use.

    >>> (flow.cuda.device_count() > 0) == flow.cuda.is_available()
    True
    """
    return gpu_count()


def current_device() -> int:
    """The index of the GPU that "cuda" means here: at first, `local_rank % device_count()`.

    >>> flow.cuda.current_device() if flow.cuda.is_available() else 0
    0
    """
    return backend_named("current_device", None).index


def _is_negative(device: GpuLike) -> bool:
    """In PyTorch, a negative index means that no GPU is chosen."""
    return isinstance(device, int) and device < 0


def set_device(device: GpuLike) -> None:
    """Make a GPU this rank's own: what "cuda" means, and where its global tensors' shards go.

    Call it before any global tensor is on "cuda". Local tensors stay where they are.

    >>> if flow.cuda.is_available():
    ...     flow.cuda.set_device(flow.cuda.current_device())
    """
    if _is_negative(device):
        return
    new, old = backend_named("set_device", device), gpus.in_use.get(None)
    if old is not None and old is not new and (reason := _reason_to_keep(old)):
        raise RuntimeError(
            f"set_device: this rank cannot leave {old.device} for {new.device}, because {reason}.\n"
            "Call set_device at the start of the program. For local tensors, use "
            f'`with flow.cuda.device({new.index})` or device="{new.device}".'
        )
    gpus.set_rank_gpu(new)
    gpus.selection.index = None


def _reason_to_keep(backend: CudaBackend) -> str | None:
    """Why this rank must keep its GPU, if it must."""
    if backend.before_host_read is not None:
        return "NCCL has connected that GPU to the others"
    gc.collect()
    for each in gc.get_objects():
        # A tensor whose constructor has failed has no spec.
        spec = getattr(each, "_spec", None) if issubclass(type(each), Tensor) else None
        if spec is not None and spec.layout.placement and spec.layout.device.type == "cuda":
            return f"it holds a shard of {spec}"
    return None


class device:
    """A context in which "cuda" names another GPU for this thread's local tensors.

    The shards of global tensors stay on the rank's own GPU. None or a negative index does nothing.

    >>> with flow.cuda.device(0 if flow.cuda.is_available() else -1):
    ...     pass
    """

    def __init__(self, device: GpuLike) -> None:
        is_none = device is None or _is_negative(device)
        self._backend = None if is_none else backend_named("device", device)
        self._outer: list[tuple[int | None, int]] = []

    def __enter__(self) -> None:
        if self._backend is not None:
            # First use makes the rank's own GPU CuPy's current one, so do that before switching.
            runtime = cuda_backend(None).xp.cuda.runtime
            self._outer.append((gpus.selection.index, runtime.getDevice()))
            runtime.setDevice(self._backend.index)
            gpus.selection.index = self._backend.index

    def __exit__(self, *exception: object) -> None:
        if self._backend is not None:
            gpus.selection.index, current = self._outer.pop()
            self._backend.xp.cuda.runtime.setDevice(current)


def synchronize(device: GpuLike = None) -> None:
    """Wait for the work that is queued on a GPU, by default the current one.

    >>> if flow.cuda.is_available():
    ...     flow.cuda.synchronize()
    """
    backend_named("synchronize", device).synchronize()


def manual_seed(seed: int) -> None:
    """`flow.manual_seed`: one stream of random numbers serves the CPU and every GPU.

    >>> flow.cuda.manual_seed(3)
    >>> flow.initial_seed()
    3
    """
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed
