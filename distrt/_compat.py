"""Keeps the old paths of private modules importable, because stored pickles name them.

tests/releases/ fails if a module that a release's pickles name has moved and is not listed here.
"""

from __future__ import annotations

import importlib
import sys

_MOVED = {
    "distrt._core.copying": "distrt._core.tensor.copying",
    "distrt._core.hooks": "distrt._core.autograd.hooks",
    "distrt._core.local_global": "distrt._core.distributed.local_global",
    "distrt._core.op": "distrt._core.dispatch.op",
    "distrt._core.reasons": "distrt._core.trace.reasons",
    "distrt._core.tracing": "distrt._core.trace.events",
    "distrt._transport.handshake": "distrt._transport.watchdog.handshake",
}


def add_old_paths() -> None:
    for old, new in _MOVED.items():
        sys.modules[old] = importlib.import_module(new)
    # The manual of release 36a8304 adds an op with this and with `distrt._core.op`.
    package = sys.modules["distrt._core.dispatch"]
    vars(package)["apply"] = package.dispatcher.apply
