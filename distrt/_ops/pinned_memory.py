"""Host tensors in pinned memory, which a GPU can read without the host's help."""

from __future__ import annotations

import contextlib

from distrt._backends.cuda import cuda_backend, gpus, pinned, uploads
from distrt._core.tasks import refuse_while_recording
from distrt._core.tensor import Tensor
from distrt._core.tensor.conversion import convert


def pin_memory(input: Tensor) -> Tensor:
    """A copy of a CPU tensor in pinned memory, or `input` if it is there already.

    `.to("cuda", non_blocking=True)` then makes no copy on the host, so leave the values alone
    until the GPU has read them.

    >>> batch = flow.ones(2).pin_memory() if flow.cuda.is_available() else flow.ones(2)
    """
    if input.is_cuda:
        raise RuntimeError(
            f"pin_memory: only CPU tensors can be pinned, not one on {input.device}."
        )
    refuse_while_recording("pin_memory", "pins host memory", "Pin the graph's inputs instead.")
    backend = cuda_backend(None)
    # A global tensor is always copied: its ranks could disagree on whether it is pinned.
    if input.is_local and is_pinned(input):
        return input
    result = convert("pin_memory", input, copy=True)
    if result._data is not None:
        array = backend.pinned_empty(result._data.shape, result._data.dtype)
        array[...] = result._data
        result._data = array
    return result


def is_pinned(input: Tensor) -> bool:
    """Whether this rank's part is in pinned memory.

    >>> flow.ones(2).is_pinned()
    False
    """
    if input.is_cuda or input._data is None or not gpus.in_use:
        return False
    backend = cuda_backend(None)
    return backend.bind(pinned.is_pinned)(backend.xp, input._data)


def upload_mode(non_blocking: bool) -> contextlib.AbstractContextManager[None]:
    """The context for a copy to a GPU. A copy to the host always waits, even if `non_blocking`."""
    return uploads.sources_stay_unchanged() if non_blocking else _ORDINARY


_ORDINARY = contextlib.nullcontext()
