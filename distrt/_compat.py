"""Keeps the old paths of private modules importable, because stored pickles name them.

tests/releases/ fails if a module that a release's pickles name has moved and is not listed here.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "distrt.nn._staging": "distrt.nn._graph_stages",
    "distrt._core.copying": "distrt._core.tensor.copying",
    "distrt._core.hooks": "distrt._core.autograd.hooks",
    "distrt._core.local_global": "distrt._core.distributed.local_global",
    "distrt._core.op": "distrt._core.dispatch.op",
    "distrt._core.reasons": "distrt._core.trace.reasons",
    "distrt._core.tracing": "distrt._core.trace.events",
    "distrt._ops.creating.data": "distrt._ops.creation.data",
    "distrt._ops.creating.drawing": "distrt._ops.creation.random",
    "distrt._ops.creating.filled": "distrt._ops.creation.filled",
    "distrt._ops.creating.limits": "distrt._ops.creation.limits",
    "distrt._ops.creating.ranges": "distrt._ops.creation.ranges",
    "distrt._ops.creating.sampling": "distrt._ops.creation.sampling",
    "distrt._ops.indexing.gathering": "distrt._ops.indexing.gather_scatter",
    "distrt._ops.normalizing.norms": "distrt._ops.normalization.norms",
    "distrt._ops.normalizing.probabilities": "distrt._ops.normalization.softmaxes",
    "distrt._ops.pinning": "distrt._ops.pinned_memory",
    "distrt._ops.products.einstein": "distrt._ops.products.einsums",
    "distrt.nn._sharding": "distrt._core.distributed.zero_setup",
    "distrt._transport.handshake": "distrt._transport.watchdog.handshake",
    "distrt.checkpoint._loading": "distrt.checkpoint._load",
    "distrt.checkpoint._saving": "distrt.checkpoint._save",
}
#: Moved modules that `import distrt` must not load, because that would slow it down.
_MOVED_LAZILY = {"distrt.utils.data._fetching": "distrt.utils.data._fetcher"}


class _LazyAlias(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED_LAZILY[self.__name__]), name)


def add_old_paths() -> None:
    sys.modules.update({old: _LazyAlias(old) for old in _MOVED_LAZILY})
    for old, new in _MOVED.items():
        sys.modules[old] = importlib.import_module(new)
    # The manual of release 36a8304 adds an op with this and with `distrt._core.op`.
    package = sys.modules["distrt._core.dispatch"]
    vars(package)["apply"] = package.dispatcher.apply
