"""Decorators that compile loops with Numba, and cache the machine code on disk."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba

from distrt._backends.cpu.tuned.simd import LANES

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
#: The files whose code is compiled into the loops of other files.
_SHARED_SOURCES = ("compiler.py", "intrinsics.py", "simd.py")
#: Longest wait for the cache's lock. A process that holds it for longer may have been stopped.
_LOCK_TIMEOUT_SECONDS = 60

SOURCE_HASH = zlib.crc32(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED_SOURCES), LANES
)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a helper that only the loops of its own file call."""
    options: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True}
    return numba.njit(**options)(function)


def loop(function: Callable[..., Any]) -> Any:
    """Compile an entry point that Python calls, on first use with each combination of dtypes."""
    # Numba names the cache file after the function, and notices changes only in that function's own
    # file. The hash in the name makes a change to the shared sources miss the cache too.
    function.__qualname__ += f"_{SOURCE_HASH:08x}"
    try:
        compiled: Any = numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(**_OPTIONS)(function)
    compile_now = compiled.compile

    def compile_with_lock(signature: Any) -> Any:
        with _cache_lock(compiled.stats.cache_path):
            try:
                return compile_now(signature)
            except OSError:
                # A full disk loses the cache entry, but not the code.
                if signature not in compiled.signatures:
                    raise
                return compile_now(signature)

    compiled.compile = compile_with_lock
    return compiled


@contextlib.contextmanager
def _cache_lock(folder: str) -> Iterator[None]:
    """Lock a cache folder, if its file system can.

    Processes that save two signatures of a function at once can leave one's code under the other's
    name. Taking turns also lets all but the first rank load the code instead of compiling it.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing is not enough if another thread has forked meanwhile.
                    cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    break
                time.sleep(0.005)
        yield
