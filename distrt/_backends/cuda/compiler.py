"""Turns CUDA source into `Launcher`s. CuPy compiles it with NVRTC, and caches the result on disk.

Every module that makes launchers has a function `sample_launchers()`, which lists some
instantiations of each kernel, so that the tests can compile them without a GPU.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrt._backends.cuda.switches import PATHS

SOURCES = Path(__file__).with_name("kernels")
#: CuPy adds -ftz=true, the architecture, and the folder of CUDA's own headers.
OPTIONS = ("--std=c++17",)
_INCLUDE = re.compile(r'^#include "(.+)".*$', re.MULTILINE)
#: NVRTC fails to load its built-in library if two threads are the first to call it.
_compiling = threading.Lock()

Extent = int | tuple[int, ...]


def divided_up(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def boolean(value: bool) -> str:
    """A bool as a C++ template argument."""
    return "true" if value else "false"


class Launcher:
    """One kernel, compiled for each device when it is first launched there."""

    __slots__ = ("_launch", "name", "source", "switch")

    def __init__(self, source: str, name: str, switch: str) -> None:
        self.source = source
        self.name = name
        #: What to put in DISTRT_CUDA_OFF to do without this kernel.
        self.switch = switch
        self._launch: Callable[..., None] = self._compile_and_launch

    def __call__(self, grid: Extent, block: Extent, *arguments: Any) -> None:
        """Queue the kernel on the current stream. Nothing checks the arguments.

        They are device arrays, None for a null pointer, NumPy scalars of the exact C type, and
        one-element NumPy arrays for structs.
        """
        if not isinstance(grid, tuple):
            grid = (grid,)
        # CuPy would round an empty grid up to one block.
        if 0 not in grid:
            self._launch(grid, block if isinstance(block, tuple) else (block,), arguments)

    def _compile_and_launch(self, *launch: Any) -> None:
        import cupy

        try:
            module = cupy.RawModule(code=self.source, options=OPTIONS, name_expressions=[self.name])
            with _compiling:
                function = module.get_function(self.name)
        except Exception as error:
            raise RuntimeError(
                f"The CUDA kernel {self.name} could not be compiled or loaded. It needs NVRTC and "
                "CUDA's headers, which `pip install nvidia-cuda-nvrtc nvidia-cuda-runtime` "
                f"provides for CUDA 13. To run without it, set DISTRT_CUDA_OFF={self.switch}.\n"
                f"{error}"
            ) from error
        self._launch = function
        function(*launch)

    def __repr__(self) -> str:
        return f"Launcher({self.name!r})"


def _with_headers(source: str, seen: set[str]) -> str:
    """Inline our own headers, since CuPy's cache is keyed by the source text alone."""

    def expand(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _with_headers((SOURCES / match[1]).read_text(), seen)

    return _INCLUDE.sub(expand, source.replace("#pragma once\n", ""))


@functools.cache
def _read(file: str) -> str:
    return _with_headers((SOURCES / file).read_text(), {file})


@functools.cache
def kernel(file: str, name: str, switch: str | None = None) -> Launcher:
    """A kernel of kernels/`file`, such as "scale<bf16, 8>". The switch is the file's by default."""
    stem = Path(file).stem
    return Launcher(_read(file), name, switch or (stem if stem in PATHS else "all"))


@functools.cache
def generated(source: str, name: str, switch: str = "all") -> Launcher:
    """A kernel of `source`, which may `#include "..."` any file of kernels/."""
    return Launcher(_with_headers(source, set()), name, switch)
