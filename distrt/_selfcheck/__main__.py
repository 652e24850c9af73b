"""Runs the comparisons of one path, under the DISTRT_CUDA_OFF that this process was given.

Without arguments it prints the paths as JSON instead.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import distrt as flow
from distrt import _transport as transport
from distrt._backends.cpu import tuned as cpu_kernels
from distrt._backends.cuda import cuda_backend, switches
from distrt._backends.cuda.tuned import FAMILIES
from distrt._layout.dtypes import DType
from distrt._selfcheck.comparisons import COMPARISONS, NEEDS, ROUTES
from distrt._selfcheck.harness import Comparison, MismatchError


class _Events(logging.Handler):
    """Reports each event at once, as a line of JSON, since the process may crash or hang next.

    A note says that distrt has taken a slower path: it has warned, or a library has declined.
    """

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = file
        self._reason = ""

    def add(self, kind: str, text: str) -> None:
        line = json.dumps([kind, text])
        if self._file is None:
            print(line, flush=True)
            return
        with self._file.open("a") as stream:
            stream.write(line + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        # The other records are about single plans, of which a library refuses some in any run.
        if "has declined" in record.msg:
            self.add("note", f"{textwrap.shorten(record.getMessage(), 80)}\n{self._reason}")
        else:
            self._reason = record.getMessage()

    def show_warning(self, message: Warning | str, category: type[Warning], *_: Any) -> None:
        if category is UserWarning:
            self.add("note", str(message))


def _describe_paths() -> list[dict[str, Any]]:
    def is_on(path: str) -> bool:
        if path == "all":
            return any(map(switches.is_on, switches.PATHS))
        is_compiled = path in (*FAMILIES, "fusion")
        return switches.is_tuned(path) if is_compiled else switches.is_on(path)

    return [
        {
            "name": path,
            "needs": NEEDS.get(path, ()),
            "ranks": 2 if path in ROUTES else 1,
            "is_on": is_on(path),
        }
        for path in (*switches.PATHS, "all")
    ]


def _cases(path: str) -> Iterator[tuple[str, Comparison, DType]]:
    """Each comparison of `path` in each dtype. Before Ampere, float16 replaces bfloat16."""
    half = flow.bfloat16 if flow.cuda.is_bf16_supported(including_emulation=False) else flow.float16
    for each in COMPARISONS:
        dtypes = [half if dtype is flow.bfloat16 else dtype for dtype in each.dtypes]
        for dtype in dict.fromkeys(dtypes if each.path == path else ()):
            yield f"{each.name} in {dtype._numpy}", each, dtype


def _check(path: str, only: str | None, events: _Events) -> bool:
    """Run a path's comparisons up to the first failure: a kernel error spoils the CUDA context."""
    if path in ROUTES and switches.is_on(path):
        route = transport.current.route_name(transport.world_group(), cuda_backend(None))
        if route != path:
            events.add("unused", "two ranks on this host cannot take this route")
            return True
    for name, comparison, dtype in _cases(path):
        if only in (None, name):
            events.add("started", name)
            try:
                comparison.check(dtype)
            except MismatchError as error:
                events.add("mismatch", str(error))
                return False
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m distrt._selfcheck", description=__doc__)
    parser.add_argument("path", nargs="?", choices=(*switches.PATHS, "all"))
    parser.add_argument("--only", help="one comparison, such as 'linear in float32'")
    parser.add_argument("--events", type=Path, help="a file to report to, in place of the output")
    options = parser.parse_args(arguments)
    if options.path is None:
        print(json.dumps(_describe_paths()))
        return 0

    events, log = _Events(options.events), logging.getLogger("distrt")
    log.addHandler(events)
    log.setLevel(logging.INFO)
    warnings.showwarning = events.show_warning  # type: ignore[assignment]
    # The reference is the plain formula, in full precision.
    cpu_kernels.ENABLED = False
    flow.backends.cudnn.allow_tf32 = False
    try:
        has_passed = _check(options.path, options.only, events)
    except Exception as error:
        events.add("error", f"{type(error).__name__}: {error}")
        traceback.print_exc()
        return 1
    if has_passed:
        events.add("passed", "")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
