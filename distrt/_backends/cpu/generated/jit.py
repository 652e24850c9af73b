"""Compiling generated kernels with Numba's LLVM, and keeping the machine code on disk.

The kernels skip Numba's translation from Python, which would dominate the time to compile them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding
from numba.core import config

from distrt._backends.cpu.generated import emitter
from distrt._backends.cpu.tuned.compiler import SOURCE_HASH
from distrt._backends.cpu.tuned.simd import processor
from distrt._backends.fusion.loops import Nest

_DIGEST_BYTES = hashlib.sha256().digest_size

binding.initialize_native_target()
binding.initialize_native_asmprinter()
binding.initialize_native_asmparser()


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(config.CACHE_DIR or caches, "distrt-kernels")  # type: ignore[attr-defined]


@functools.cache
def _toolchain() -> bytes:
    """The part of the cache key that all kernels share: our sources, LLVM and the processor."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return b"".join([*sources, repr((SOURCE_HASH, llvmlite.__version__, processor())).encode()])


@functools.cache
def compiled(nest: Nest) -> Callable[..., None]:
    """The function that `emitter.module_for` describes. It releases the GIL."""
    name, features = processor()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        name, features, opt=2, jit=True
    )
    path = cache_folder() / hashlib.sha256(_toolchain() + repr(nest).encode()).hexdigest()
    code = _read(path)
    if code is None:
        code = machine.emit_object(binding.parse_assembly(str(emitter.module_for(nest))))
        _write(path, code)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    arrays = [ctypes.py_object] * (1 + len(nest.dtypes))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, *arrays)
    function: Any = signature(engine.get_function_address(emitter.NAME))
    function.engine = engine  # which owns the code
    return function


def _read(path: Path) -> bytes | None:
    """A file is the code's digest and then the code, so that a damaged one is never run."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == content[:_DIGEST_BYTES] else None


def _write(path: Path, code: bytes) -> None:
    # Without a writable folder, the next process compiles the kernel again.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
