"""Uploads through pinned host memory, which do not wait for the device."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from distrt._backends.base import Array
from distrt._backends.cuda.pinned import HostArray, is_pinned, pinned_empty

#: CuPy never releases pinned memory, and rounds each size up to a power of two. Larger arrays
#: therefore go from where they are, and the host waits for them.
_LARGEST_STAGED = 2**29


class _NonBlocking(threading.local):
    #: Whether the program has promised not to change pinned sources until the GPU has read them.
    is_on = False


_non_blocking = _NonBlocking()


@contextlib.contextmanager
def sources_stay_unchanged() -> Iterator[None]:
    """The scope of `non_blocking=True`: the GPU reads pinned arrays directly, with no staging."""
    before, _non_blocking.is_on = _non_blocking.is_on, True
    try:
        yield
    finally:
        _non_blocking.is_on = before


def upload(xp: Any, array: HostArray, may_stage: bool) -> Array:
    """A copy in C order on the current GPU. The caller may overwrite `array` at once.

    CuPy keeps a pinned source alive until the GPU has read it, but does not copy it first.
    """
    if array.size == 0:
        return xp.empty(array.shape, array.dtype)
    if array.ndim == 0:
        # CuPy fills a 0-d array by value, and takes -0.0 for 0.0.
        if array == 0 and any(array.tobytes()):
            return upload(xp, array.reshape(1), may_stage).reshape(())
        return xp.asarray(array)
    if _non_blocking.is_on and array.flags.c_contiguous and is_pinned(xp, array):
        return xp.asarray(array)
    if may_stage and array.nbytes <= _LARGEST_STAGED:
        with contextlib.suppress(MemoryError):
            staged = pinned_empty(xp, array.shape, array.dtype)
            staged[...] = array
            return xp.asarray(staged)
    result = xp.empty(array.shape, array.dtype)
    result.set(np.ascontiguousarray(array))
    xp.cuda.get_current_stream().synchronize()
    return result
