"""Questions about the GPUs, and waiting for them."""

from __future__ import annotations

from distrt._backends.cuda import cuda_backend, gpu_count
from distrt._core.random import default_generator
from distrt._layout.device import Device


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
    """The index of the GPU that "cuda" means on this rank: `local_rank % device_count()`.

    >>> flow.cuda.current_device() if flow.cuda.is_available() else 0
    0
    """
    index = cuda_backend(None).device.index
    assert index is not None
    return index


def synchronize(device: Device | str | int | None = None) -> None:
    """Wait for the work that is queued on a GPU, by default this rank's. Only timing needs this.

    >>> if flow.cuda.is_available():
    ...     flow.cuda.synchronize()
    """
    target = Device("cuda" if device is None else device)
    if target.type != "cuda":
        raise ValueError(f"synchronize: {device!r} is not a GPU.")
    cuda_backend(target.index).synchronize()


def manual_seed(seed: int) -> None:
    """`flow.manual_seed`: one stream of random numbers serves the CPU and every GPU.

    >>> flow.cuda.manual_seed(3)
    >>> flow.initial_seed()
    3
    """
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed
